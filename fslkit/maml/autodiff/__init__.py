"""What it takes to differentiate any torch module twice, correctly and quickly, in a loop or under `vmap`."""
