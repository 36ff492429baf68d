"""More pairs with common mistakes, on which the checks were developed too."""
