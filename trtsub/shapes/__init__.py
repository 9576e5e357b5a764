"""What is known of sizes: inferred for every request, and derived for the ranges."""
