"""The update: packs the loss table into tries, takes the gradient, and steps the optimizer."""
