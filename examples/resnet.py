"""Say what is in some images, with ResNet-18."""

from typing import Any

import numpy as np

import portensor as pt
from command_line import array_of, needs, new_parser, positive, run
from pretrained import config_of, weights_of

with needs("examples"):
    from PIL import Image, ImageOps

MODEL = "timm/resnet18.a1_in1k"
#: timm's files do not name ImageNet's classes, but this model's config.json does.
IMAGENET_LABELS = "microsoft/resnet-50"


def forward(params: dict[str, Any], x: Any) -> Any:
    """Return the logits for images of shape (batch, 3, height, width)."""

    def conv_norm(x: Any, conv: str, norm: str, stride: int = 1) -> Any:
        weight = params[f"{conv}.weight"]
        x = pt.nn.conv2d(x, weight, stride=stride, padding=weight.shape[-1] // 2)
        names = ("running_mean", "running_var", "weight", "bias")
        return pt.nn.batch_norm(x, *[params[f"{norm}.{name}"] for name in names])

    def block(x: Any, name: str, stride: int) -> Any:
        y = pt.nn.relu(conv_norm(x, f"{name}.conv1", f"{name}.bn1", stride))
        if f"{name}.downsample.0.weight" in params:
            x = conv_norm(x, f"{name}.downsample.0", f"{name}.downsample.1", stride)
        return pt.nn.relu(x + conv_norm(y, f"{name}.conv2", f"{name}.bn2"))

    x = pt.nn.max_pool2d(pt.nn.relu(conv_norm(x, "conv1", "bn1", 2)), 3, stride=2, padding=1)
    for stage in (1, 2, 3, 4):
        x = block(x, f"layer{stage}.0", 1 if stage == 1 else 2)
        x = block(x, f"layer{stage}.1", 1)
    return pt.nn.linear(pt.nn.adaptive_avg_pool2d(x, 1)[:, :, 0, 0], params["fc.weight"], params["fc.bias"])


def read_image(path: str, settings: dict[str, Any]) -> Any:
    """Return the middle of an image as it is displayed, in the size and the units that a model expects."""
    with Image.open(path) as file:
        image = ImageOps.exif_transpose(file)
    if image.mode.startswith("I;16"):  # Pillow would clip 16-bit grey at 255.
        image = Image.fromarray((np.asarray(image) >> 8).astype("uint8"))
    image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    size, reach = settings["input_size"][-1], min(image.size) * settings["crop_pct"] / 2
    x, y = image.width / 2, image.height / 2
    image = image.resize((size, size), Image.Resampling.BICUBIC, (x - reach, y - reach, x + reach, y + reach))
    pixels = (np.asarray(image.convert("RGB")) / 255 - settings["mean"]) / settings["std"]
    return pixels.transpose(2, 0, 1).astype("float32", order="C")


def main(argv: list[str] | None = None) -> None:
    parser = new_parser(__doc__)
    parser.add_argument("images", nargs="+", help="files that Pillow can read")
    parser.add_argument("--model", default=MODEL, help="a name on the Hub, or a folder, in timm's layout")
    parser.add_argument("--labels", help="a model whose config.json names the classes in id2label")
    parser.add_argument("--top", type=positive, default=5, help="how many classes to show")
    args = parser.parse_args(argv)
    config, like = config_of(args.model), array_of(args.backend)
    if config.get("architecture") != "resnet18":
        raise ValueError(f"{args.model} is not a ResNet-18 in timm's layout")
    images = np.stack([read_image(path, config["pretrained_cfg"]) for path in args.images])
    source = args.labels or (IMAGENET_LABELS if args.model == MODEL else args.model)
    labels = config_of(source).get("id2label", {})
    logits = forward(weights_of(args.model, like), pt.convert(images, like=like))
    best = pt.to_numpy(pt.top_k(pt.nn.softmax(logits), min(args.top, logits.shape[-1])))
    for path, chances, classes in zip(args.images, *best, strict=True):
        print(path)
        for chance, number in zip(chances, classes, strict=True):
            print(f"  {chance:6.1%}  class {number}  {labels.get(str(number), '')}".rstrip())


if __name__ == "__main__":
    run(main)
