"""The kernels that compute a step, one set for each kind of device."""
