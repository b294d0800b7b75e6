"""Time stepping of finite networks."""
