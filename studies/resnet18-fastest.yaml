# As resnet18.yaml, but the search may also cut channels.
# ImageNet-pretrained ResNet-18, fine-tuned on a sample of Fashion-MNIST (Zalando SE, MIT licence).
# The first run downloads 47 MB of weights from the Hugging Face hub; the images ship with the package.
model:
  name: timm/resnet18.a1_in1k
data:
  name: fashion-sample
  size: 64
teacher: {images: 8000}

# A value is fixed, a list of choices, or {min, max, log, step}. A size is a count or a percentage of the channels.
space:
  - layers: "layer[12].*.conv*" # a pattern on module names; `search check` lists them
    per: stage # who shares one choice: layer, block, stage or all
    width: {min: 25%, max: 100%} # the channels that are kept; the stem and the shortcuts follow
    dense: {}
    lcnn: # lookup convolutions
      dictionary: [50%, 100%]
      sparsity: {min: 0.4, max: 0.99} # the fraction of zeros; within a range, each layer learns its own
      lambda: {min: 0, max: 0.3} # prunes further in training
    lbc: &anchors # local binary convolutions
      anchors: [100%, 200%]
      sparsity: 0.99
    lccl: &gates # collaborative gates; they are placed on the stages that choose them
      gate: shared
      sparsity: {min: 0.2, max: 0.6} # the fraction of closed gates

  # The wide stages have most to spare.
  - layers: "layer[34].*.conv*"
    per: stage
    width: {min: 12.5%, max: 100%}
    dense: {}
    lcnn: {dictionary: [50%, 100%], sparsity: {min: 0.75, max: 0.995}, lambda: {min: 0, max: 0.3}}
    lbc: *anchors
    lccl: *gates

  # Left dense, the stem and the shortcuts would cap the saving at 13x.
  - layers: conv1
    dense: {}
    lcnn: {dictionary: 100%, sparsity: {min: 0.2, max: 0.95}}
  - layers: "layer*.downsample.0"
    per: all
    dense: {}
    lcnn: {dictionary: 100%, sparsity: {min: 0.2, max: 0.98}}

target: {precision: [fp32, int8], threads: 1, batch: 1}
budget: {trials: 40, time: 9m} # whichever ends first; the time covers the whole run
