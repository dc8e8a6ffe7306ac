from methods import to_pixel_range


def random_start(step, width):
    return to_pixel_range(step.images + step.noise.uniform(width * step.eps))
