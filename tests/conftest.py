from test_uhm import isolated  # noqa: F401  # Every test runs seeded, in a folder of its own.
