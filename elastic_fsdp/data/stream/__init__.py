"""Data with no index, cut into one lane for each micro-batch of a step.

`stream` is what the user builds. `lane` gives a lane's samples epoch after epoch, each read by a `reader`, and `place`
stores how far it has come. `isolation` keeps lanes from seeing each other or the job's ranks. `checks` run before
training, and `libraries` has what is known of particular libraries.
"""
