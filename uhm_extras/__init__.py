"""Everything that uhm.py can train without. It hands over to `api`.

Imports run one way: data, agents, runs, reports, commands.
"""
