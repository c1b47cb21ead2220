"""Everything that uhm.py can train without. Each module has one job, and uses only uhm.__all__."""
