model: {name: cifar/resnet8}
data: {name: fashion-sample, size: 16, validation: 300, limit: 1000}
space:
  - layers: "layer*.conv*"
    per: stage
    width: [50%, 100%]
    dense: {}
    lcnn: {dictionary: [50%, 100%], sparsity: {min: 0.5, max: 0.9}, lambda: {min: 0, max: 0.2}}
    lbc: {anchors: [100%, 200%], sparsity: 0.95}
    lccl: {sparsity: {min: 0.2, max: 0.5}}
teacher: {images: 6400, learning_rate: 0.1}
train: {images: 640, rungs: 2, learning_rate: 0.03}
budget: {trials: 5}
