# A pretrained ImageNet model on your own photos. It needs `pip install timm`, and downloads
# the weights once:
#   robaudit run configs/imagenet.yaml --set data.path=PHOTOS
model:
  timm: timm/resnet18.a1_in1k  # or torchvision: resnet50, or transformers: microsoft/resnet-50
data:
  path: photos                 # a folder of class folders, or a CSV with file and label columns
preprocessing: pretrained      # the library's own resize, crop and normalization
threat:
  norm: linf
  epsilon: 0.25/255            # a normally trained model keeps next to nothing at 1/255
