"""From a model's name to a running model: checkpoints, negotiation, the plan and the load pipeline.

`planner.py` opens a checkpoint (`checkpoints.py`), has the model declare its parts (`skeleton.py`), gives
each rank a share of them (`shares.py`) and fits that into memory (`fitting.py`). The result is a `Blueprint`.
Only then does `pipeline.py` read the weights. `dense.py` is the shortest way from a file to a device.
"""
