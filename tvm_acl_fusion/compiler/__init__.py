"""From a Relax module to code: fuse, lower the rest, generate, link."""
