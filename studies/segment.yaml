# Segmentation, with no download: segment.py has a U-Net, and draws its images and masks. Points are judged by mIoU.
model: segment.py:UNet
data:
  name: segment.py:Shapes
  classes: [background, box, disc]
# For files of your own:
# data: {name: photos, masks: masks, ignore_index: 255}

teacher: {images: 12000}
budget: {trials: 12, time: 3m}
