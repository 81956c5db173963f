# A study of one's own model, data, loss and metric, all in locate.py. The output is a position, and not a class.
model: locate.py:model
data:
  name: locate.py:data
  arguments: {images: 8000}
task:
  loss: locate.py:loss
  metric: locate.py:pixel_error
  better: lower

teacher: {images: 32000}
budget: {trials: 12, time: 3m}
