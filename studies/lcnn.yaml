# Lookup-based convolution (Bagherinezhad, Rastegari and Farhadi, CVPR 2017), from scratch under the paper's two rules.
# The data is CIFAR-10 (Krizhevsky, Nair and Hinton). For a copy that you have: --set data.name=DIRECTORY
#
# The paper trains full-width networks on ImageNet at 224 px. Its plans are the presets lcnn-resnet18-fast
# (dictionaries of 16, 32, 64 and 128 by stage), lcnn-resnet18-accurate (128 to 1,024), lcnn-alexnet-fast and
# lcnn-alexnet-accurate. For the first, name torchvision/resnet18 and write `space: [{preset: lcnn-resnet18-fast}]`.
model:
  name: cifar/resnet10
  arguments: {width: 16}
data: torchvision/CIFAR10

space:
  - layers: ["layer*", fc]
    per: all
    lcnn:
      dictionary: [25%, 50%, 200%]
      pruning: [top-s, threshold]
      s: 2 # lookups for each filter and position, under top-s
      epsilon: 0.01 # the threshold, in Glorot deviations
      lambda: [0.1, 0.2, 0.3] # the paper's λ′
  - layers: conv1
    lcnn: {dictionary: 3, pruning: threshold, epsilon: 0.01, lambda: 0.1}

train: {start: scratch, images: 16000, rungs: 2}
budget: {trials: 8, time: 4m}
