"""Each class here is a fact, with the code that collects it. Nothing else touches the model or the data."""
