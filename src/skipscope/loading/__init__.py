"""From the arguments MODEL and DATA, in any of their forms, to a model, a data set and a batch."""
