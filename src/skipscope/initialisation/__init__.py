"""Plans and applies new weights for a network that would not train."""
