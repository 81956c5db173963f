# The width table of Local Binary Convolutional Neural Networks (Juefei-Xu, Boddeti and Savvides, CVPR 2017).
# The data is CIFAR-10 (Krizhevsky, Nair and Hinton). For a copy that you have: --set data.name=DIRECTORY
#
# The paper's table has 10 blocks and 512 anchors, and reaches 82.74, 85.57, 88.18 and 90.70% at these widths. Its best
# CIFAR-10 network, at 92.99%, is {depth: 50, width: 384, anchors: 512, sparsity: 0.9, hidden: 512}.
model:
  name: cifar/lbcnn
  arguments:
    width: [16, 32, 64, 128] # searched, so each trains from scratch; speedups are against the widest
    depth: 3
    anchors: 32
    sparsity: 0.9 # the fraction of zeros, which is one minus the paper's "sparsity"
    hidden: 128
    shared: true
data: torchvision/CIFAR10

train: {images: 20000, rungs: 1}
target: {precision: fp32}
sampler: grid
budget: {trials: 3}
