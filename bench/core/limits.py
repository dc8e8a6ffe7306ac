"""Upper limits on counts; docs/protocols.md lists them. A larger value is taken for a typo, and refused at once."""

MAX_IMAGES = 1_000_000_000
MAX_EPOCHS = 1_000_000
MAX_STEPS = 1_000_000  # of an attack on one image, or of a method on one batch
MAX_WORKERS = 1024
MAX_ROUNDS = 1000
MAX_RUNS = 10_000
MAX_TABLES = 200  # of one sweep
# Any other whole number, such as a plug-in's setting, must fit in a tensor.
MAX_INTEGER = 2**63 - 1
