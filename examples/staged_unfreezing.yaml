steps: 90
stages:  # what trains from each step on
  0: head
  30: head, blocks[-1]
  60: "*"
layer_decay: {layers: blocks, lr: 3e-2, decay: 0.5}
groups:
  "class:*Norm*, *.bias": {weight_decay: 0}
