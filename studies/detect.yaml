# Detection, with no download: detect.py has a detector with two heads, and draws its images. Points are judged by mAP.
model: detect.py:build_model
data: detect.py:Shapes
# For files of your own, with a COCO file or a directory of YOLO files:
# data: {name: photos, boxes: annotations.json}
task:
  postprocess: detect.py:postprocess
  loss: detect.py:compute_loss # only because this model starts untrained; a trained one needs none

teacher: {images: 16000}
budget: {trials: 12, time: 3m}
