"""How a student is trained."""

from typing import Annotated, Literal

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt

from clip_distill.config.base import ConfigSection, Fraction, OneOrMore

Phase = Literal["text", "image", "joint"]


class BalanceConfig(ConfigSection):
    by: Literal["auto", "class", "cluster"] = "auto"
    """What to balance. auto takes classes where there are some, and otherwise clusters of teacher embeddings."""
    resample: Fraction = 0.0
    """Sample an image in proportion to its group's size to the minus this power. 1 samples all groups equally."""
    beta: float = Field(default=0.0, ge=0, lt=1)
    """The class-balanced loss: weight an image by (1 - beta) / (1 - beta ** its group's size). Try 0.99."""


class LossConfig(ConfigSection):
    cosine: NonNegativeFloat = 8.0
    """Weight of 1 - cosine to the teacher's embedding."""
    bank: NonNegativeFloat = 1.0
    """Weight of the KL divergence against the memory bank of teacher embeddings."""
    links: float = Field(default=0.4, ge=0, lt=1)
    """The fraction of that target that goes to an item's positive pairs, beside the teacher's distribution."""
    contrastive: NonNegativeFloat = 0.5
    """Weight of symmetric InfoNCE."""
    kl: NonNegativeFloat = 1.0
    """Weight of the joint phase's KL divergence to the teacher's similarities in the batch."""
    interactive: NonNegativeFloat = 0.0
    """Weight of the joint phase's InfoNCE between each student tower and the teacher's other one."""
    custom: str | None = Field(default=None, pattern=r"^[\w.]+:[\w.]+$")
    """A loss of your own, as module:function. It is added to the others."""
    debias: float = Field(default=0.0, ge=0, lt=1)
    """The debiased contrastive loss: the probability that a negative is really a positive. Try 0.1."""
    sharpness: PositiveFloat = 0.6
    """The logit scale (1 / temperature) of both KL terms, and InfoNCE's initial one, relative to the teacher's."""
    bank_size: PositiveInt = 4096
    """The number of teacher embeddings that each step samples for the memory bank."""


class AugmentationConfig(ConfigSection):
    crop: float = Field(default=0.75, gt=0, le=1)
    """The smallest fraction of the width or height that a random crop keeps. 1 turns cropping off."""
    flip: bool = True
    """Flip half of the images horizontally, but never one that has a text with "left" or "right" in it."""
    features: float = Field(default=0.2, ge=0, lt=1)
    """The dropout probability of the image backbone's features, before the projection head."""
    jitter: Fraction = 0.0
    """ColorJitter's strength for brightness, contrast and saturation. Hue gets a tenth of it."""
    randaugment: int = Field(default=0, ge=0, le=30)
    """RandAugment's magnitude, for two operations an image. 0 turns it off."""
    mixup: Fraction = 0.0
    """The probability that an image is blended with another. It needs the online teacher and device batches."""
    views: NonNegativeInt = 0
    """Fixed views of each image that get teacher embeddings of their own. Each costs a pass of the teacher."""
    synonyms: Fraction = 0.0
    """The probability that a common English word is replaced by a synonym."""
    general_texts: float = Field(default=0.0, ge=0, lt=1)
    """The fraction of the text phase's texts that are replaced by generated ones. It needs the online teacher."""
    queries: float = Field(default=0.15, ge=0, lt=1)
    """Generated queries' fraction of the teacher's time, or of the repeated text samples with --steps or --epochs."""
    typos: Fraction = 0.05
    """The probability that a text gets a typo in the text phase. Its target stays the correct text's."""
    withheld: Annotated[list[str], OneOrMore] = []
    """Words or phrases that no generated query may contain, such as a benchmark's class names."""


class TrainingConfig(ConfigSection):
    phases: dict[Phase, NonNegativeFloat] = {"text": 0.4, "image": 0.55, "joint": 0.05}
    """The phases in order, each with its fraction of the training time or steps."""
    batch_size: int | None = Field(default=None, ge=2)
    """Items a step over all processes. By default 64 on a CPU and up to 256 a GPU."""
    micro_batch: PositiveInt | None = None
    """Items that a process encodes at once. More take two passes, and keep all their negatives. 128, or 512 a GPU."""
    rate_batch: PositiveInt | None = None
    """The batch size that the learning rates are for; they scale linearly. By default 64, and at most twofold."""
    image_rate: PositiveFloat = 5e-4
    """The image tower's maximum learning rate."""
    text_rate: PositiveFloat = 2e-4
    """The text tower's maximum learning rate. It follows --student; 0.0002 with --text-model or --prune.layers."""
    joint_rate: PositiveFloat = 0.2
    """The joint phase's learning rates, as a fraction of those two."""
    warmup: float = Field(default=0.05, ge=0, lt=1)
    """The fraction of each phase over which the learning rate rises linearly from zero."""
    weight_decay: NonNegativeFloat = 0.05
    """AdamW's weight decay, on matrices and kernels."""
    dropout: float = Field(default=0.0, ge=0, lt=1)
    """The probability of every dropout layer in the student."""
    frozen_stages: Fraction | None = None
    """The fraction of the image backbone's stages that is frozen. By default half, or none with much data."""
    ridge: bool = True
    """Initialize each projection head by ridge regression onto the teacher's embeddings."""
    calibrate: bool = True
    """After training, apply mean centering and hubness correction, so that no image ranks high for every query."""
    online_teacher: bool = False
    """Keep the teacher loaded, and have it embed each augmented view."""
    device_batches: bool = False
    """Keep the images on the device, and augment whole batches there. The default on CUDA."""
    cuda_graphs: bool = False
    """On one CUDA device, replay each step as a CUDA graph. Unverified, and so off by default."""
    gradient_checkpointing: bool = False
    """Compute each layer again in the backward pass, to save memory."""
    compile: bool = False
    """Run the image towers through torch.compile, which takes a minute or more to start."""
    workers: NonNegativeInt | None = None
    """Processes that prepare batches ahead, on Linux. By default the spare cores beside a GPU, and none on a CPU."""
    precision: Literal["auto", "fp32", "bf16", "fp16"] = "auto"
    """The precision of the teacher and of training. auto picks the fastest for the device."""
    pixel_memory: NonNegativeFloat = 2.0
    """Gigabytes of decoded images to keep in host memory. The rest are decoded at each use."""
    checkpoint_seconds: NonNegativeFloat = 180
    """The time between checkpoints."""
    seed: int = Field(default=0, ge=0)
    """Fixes the order, the augmentation and the memory bank's samples."""
