"""Time stepping of any semi-discrete system, be it an ODE or a PDE by the method of lines."""
