"""Evaluate a saved agent, look at it, export it, or tabulate a folder of runs.

python eval.py RUN                        the score, with no dataset and no repeated flags
python eval.py RUN --video policy.gif     also --futures and --errors, which picture the model
python eval.py RUN --export policy.onnx   the policy alone; also .pt2
python eval.py runs --format latex        a table of all runs below a folder; --curves draws them
"""

from uhm_extras.commands.evaluate import main

if __name__ == "__main__":
    main()
