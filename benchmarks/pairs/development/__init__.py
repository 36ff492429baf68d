"""More pairs on which the checks were developed. No weights are fitted to them."""
