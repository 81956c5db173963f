# A quick study that needs no network: a small ResNet, trained from scratch on a sample of Fashion-MNIST
# (Zalando SE, MIT licence) that ships with the package.
model:
  name: cifar/resnet14
data:
  name: fashion-sample
  size: 28
  validation: 1000

space:
  - layers: "layer*.conv*" # a pattern on module names; `search check` lists them
    per: stage # who shares one choice: layer, block, stage or all
    dense: {}
    lcnn: {dictionary: [50%, 100%], sparsity: {min: 0.6, max: 0.95}, lambda: {min: 0, max: 0.3}}
    lbc: {anchors: [100%, 200%], sparsity: 0.98}
    lccl: {gate: shared, sparsity: {min: 0.2, max: 0.6}}

planner: false # its tables would take a third of this study's time
teacher: {images: 16000, learning_rate: 0.1} # how the original model is trained
train: {images: 1600} # how each trial is, at first
budget: {trials: 12, time: 100s}
