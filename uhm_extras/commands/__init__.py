"""uhm-eval and uhm-sweep."""
