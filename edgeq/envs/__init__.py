"""Atari and Gymnasium environments behind one interface, `envs.base.Envs`.

`envs.factory` opens them. `envs.base` and `envs.preprocessing` import neither library.
"""
