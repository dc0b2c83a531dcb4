"""What estimate_cpu.py and estimate_mali.py are made of."""
