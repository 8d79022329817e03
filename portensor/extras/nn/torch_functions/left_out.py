"""The functions that have no op, and what to use in their place."""

from ....dispatch import TORCH_INSTEAD

_INSTEAD = {
    "adaptive_max_pool1d adaptive_max_pool2d adaptive_max_pool3d": "`pt.nn.max_pool2d`, or `xp.max`",
    "fractional_max_pool2d fractional_max_pool3d": "`pt.nn.max_pool2d`",
    "lp_pool1d lp_pool2d lp_pool3d": "`pt.nn.avg_pool2d(x**p, size, divisor_override=1) ** (1 / p)`",
    "max_unpool1d max_unpool2d max_unpool3d": "`pt.scatter_along_axis` into zeros, with the axes merged",
    "local_response_norm": "`pt.nn.avg_pool1d` of the squares, along the channels",
    "alpha_dropout feature_alpha_dropout": "`xp.where` with a mask from `rng.bernoulli`",
    "rrelu": "`xp.where(x >= 0, x, slopes * x)`, with slopes from `rng.uniform`",
    "gumbel_softmax": "`pt.nn.softmax((logits - xp.log(-xp.log(u))) / tau)`, with `u` from `rng.uniform`",
    "bilinear": '`pt.einsum("...i,oij,...j->...o", a, weight, b) + bias`',
    "channel_shuffle native_channel_shuffle": "`pt.take` along the channels",
    "conv_tbc": "`pt.nn.conv1d`, with the time axis last",
    "grouped_mm scaled_mm scaled_grouped_mm": "`xp.matmul`, or `pt.quantize.matmul`",
    "multi_head_attention_forward": "`pt.nn.linear` and `pt.nn.scaled_dot_product_attention`",
    "linear_cross_entropy": "`pt.nn.cross_entropy` of `pt.nn.linear`",
    "pairwise_distance": "`xp.linalg.vector_norm(a - b + eps, axis=-1, ord=p)`",
    "pdist": "`pt.cdist(x, x)`",
    "upsample upsample_bilinear upsample_nearest": "`pt.nn.interpolate`",
    "gaussian_nll_loss": "`xp.mean(xp.log(var) + (x - target) ** 2 / var) / 2`",
    "poisson_nll_loss": "`xp.mean(xp.exp(x) - target * x)`",
    "soft_margin_loss": "`-xp.mean(pt.nn.logsigmoid(target * x))`",
    "multilabel_soft_margin_loss": "`pt.nn.binary_cross_entropy_with_logits`",
    "cosine_embedding_loss": "`pt.cosine_similarity` and `pt.nn.relu`",
    "hinge_embedding_loss margin_ranking_loss multi_margin_loss multilabel_margin_loss triplet_margin_loss "
    "triplet_margin_with_distance_loss": "the mean of `pt.nn.relu(margin - gap)`",
}
TORCH_INSTEAD.update({f"F.{name}": instead for names, instead in _INSTEAD.items() for name in names.split()})
