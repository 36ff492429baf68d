"""What a watch may spend. A check that would take more is made smaller, or is listed as unchecked."""

MIB = 2**20

READ_EVERY = 20
"""The number of steps from one read of the device to the next, once a run has started."""

# On the device.
STATISTICS = 16 * MIB
"""The buffer for losses and samples."""
RECENT_BATCHES = 32 * MIB
"""The buffer for the batches since the last read, which is fetched only to trace a NaN."""
PREDICTIONS = 8 * MIB
"""For each of the last layers' results, in a model's first pass."""
DEVICE_SIGNAL = 64 * MIB
"""The largest signal of a pass of our own, which runs while those of the user's are freed."""

# On the host.
WEIGHTS = 48 * MIB
"""A larger model is not copied, and only a corner of each weight is."""
DATA_OF_A_PASS, FIRST_BATCHES = 32 * MIB, 64 * MIB
PROBES = 256 * MIB
"""For all that the checks hold while they run a replica."""

# In time.
RECORDED_OPERATIONS = 10_000
"""Of a run's first passes, which are recorded for their batches."""
LONGEST_PASS = 30_000
PROBED_OPERATIONS, PROBED_FLOPS = 2_500, 5e9
"""Of one forward pass of a replica."""
TRIAL_FLOPS = 1e9
"""The same, for one on which remedies are tried."""
