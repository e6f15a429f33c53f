"""How often the default rules name a training program's mistake, and spare a healthy one.

Each sub-package is a set of programs, declared with ``programs.faulty`` and ``programs.healthy``.
The programs are model-written and model-labelled, without sight of the rules.
"""
