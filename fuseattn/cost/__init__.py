"""The roofline model that picks a kernel, its tiles and its splits. Pure functions of shapes."""
