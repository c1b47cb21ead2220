"""Value six policies on each of five MuJoCo bodies, from one noisy log, and compare with rollouts.

python experiments/body_values.py --bodies hopper --methods uhm td fqe    (fqe needs d3rlpy)
python experiments/body_values.py --tune      a baseline's error at each target rate
python experiments/body_values.py --table     from the rows in experiments/results/bodies.csv
"""
