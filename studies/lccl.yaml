# Low-cost collaborative layers (Dong, Huang, Yang and Yan, CVPR 2017) on pre-activation ResNet-20, from scratch.
# The data is CIFAR-10 (Krizhevsky, Nair and Hinton). For a copy that you have: --set data.name=DIRECTORY
#
# The paper trains for 200 to 1,000 epochs, on depths up to 164 and on wide ResNets. Its shortest schedule is
#   train: {start: scratch, images: 10000000, rungs: 1, optimiser: sgd, schedule: steps, learning_rate: 0.1}
# and its own gate is {norm: learned, activation: relu}.
model: cifar/preact-resnet20
data: torchvision/CIFAR10

space:
  - preset: lccl-resnet # every 3x3 layer but the first
    per: all
    lccl:
      sparsity: [0.3, 0.5]
      reads: [after, before] # the block's batch norm and ReLU

train: {start: scratch, images: 20000, rungs: 1}
target: {precision: fp32}
sampler: grid
budget: {trials: 4}
