"""Figures in Plotly's JSON schema, for plotly.js or ``plotly.graph_objects.Figure``.

They are plain dictionaries: building them through plotly.py takes longer than drawing them.
"""
