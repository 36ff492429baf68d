class Divergence:
    def __init__(self):
        self.steps = []
        self.samples = []

    def after_step(self, step, loss, sizes, names):
        self.steps.append((loss, sizes))

    def after_samples(self, samples):
        self.samples.append(samples)

    wants_sample = False
