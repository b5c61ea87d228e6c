"""A tiny checkpoint of each of transformers' families of detector, with random weights and its real processor."""

import torch
import transformers as hf

LABELS = {0: "cat", 1: "Star", 2: "dog"}
SHORTEST_EDGE = {"size": {"shortest_edge": 96, "longest_edge": 160}}


def _square(side):
    return {"size": {"height": side, "width": side}}


def _resnet(*stages):
    return hf.ResNetConfig(embedding_size=8, hidden_sizes=[16] * 4, depths=[1] * 4, out_indices=list(stages))


def _like_detr(config_class, **options):
    widths = {"d_model": 32, "encoder_ffn_dim": 32, "decoder_ffn_dim": 32, "encoder_layers": 1}
    return config_class(**{"backbone_config": _resnet(4)} | widths | options)


def _like_rt_detr(config_class, backbone):
    widths = dict.fromkeys(["encoder_hidden_dim", "d_model", "encoder_ffn_dim", "decoder_ffn_dim"], 32)
    return config_class(
        backbone_config=backbone,
        encoder_in_channels=[16] * 3,
        decoder_in_channels=[32] * 3,
        num_denoising=10,
        anchor_image_size=[96, 96],
        **widths,
    )


def _hgnet():
    return hf.HGNetV2Config(
        stem_channels=[3, 8, 8],
        stage_in_channels=[8, 16, 16, 16],
        stage_mid_channels=[8] * 4,
        stage_out_channels=[16] * 4,
        hidden_sizes=[16] * 4,
        stage_num_blocks=[1] * 4,
        stage_numb_of_layers=[1] * 4,
        out_indices=[2, 3, 4],
    )


def _rt_resnet():
    return hf.RTDetrResNetConfig(embedding_size=8, hidden_sizes=[16] * 4, depths=[1] * 4, out_indices=[2, 3, 4])


def _like_lw_detr(config_class, backbone_class, **options):
    backbone = backbone_class(hidden_size=32, num_hidden_layers=2, num_attention_heads=2, out_indices=[1, 2])
    return config_class(backbone_config=backbone, d_model=32, decoder_ffn_dim=32, group_detr=2, **options)


def _rf_detr():
    return _like_lw_detr(hf.RfDetrConfig, hf.RfDetrDinov2Config, intermediate_size=32)


def _yolos():
    widths = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
    return hf.YolosConfig(image_size=[96, 160], num_detection_tokens=20, **widths)


FAMILIES = {
    "detr": lambda: (_like_detr(hf.DetrConfig), hf.DetrImageProcessor(**SHORTEST_EDGE)),
    "table_transformer": lambda: (_like_detr(hf.TableTransformerConfig), hf.DetrImageProcessor(**SHORTEST_EDGE)),
    "conditional_detr": lambda: (
        _like_detr(hf.ConditionalDetrConfig),
        hf.ConditionalDetrImageProcessor(**SHORTEST_EDGE),
    ),
    "dab_detr": lambda: (
        _like_detr(hf.DabDetrConfig, hidden_size=32),
        hf.ConditionalDetrImageProcessor(**SHORTEST_EDGE),
    ),
    "deformable_detr": lambda: (
        _like_detr(hf.DeformableDetrConfig, backbone_config=_resnet(2, 3, 4), d_model=64),
        hf.DeformableDetrImageProcessor(**SHORTEST_EDGE),
    ),
    "yolos": lambda: (_yolos(), hf.YolosImageProcessor(**SHORTEST_EDGE)),
    "rt_detr": lambda: (_like_rt_detr(hf.RTDetrConfig, _rt_resnet()), hf.RTDetrImageProcessor(**_square(96))),
    "rt_detr_v2": lambda: (_like_rt_detr(hf.RTDetrV2Config, _rt_resnet()), hf.RTDetrImageProcessor(**_square(96))),
    "d_fine": lambda: (_like_rt_detr(hf.DFineConfig, _hgnet()), hf.RTDetrImageProcessor(**_square(96))),
    "deimv2": lambda: (_like_rt_detr(hf.Deimv2Config, _hgnet()), hf.RTDetrImageProcessor(**_square(96))),
    "lw_detr": lambda: (
        _like_lw_detr(hf.LwDetrConfig, hf.LwDetrViTConfig, projector_scale_factors=[1.0]),
        hf.DeformableDetrImageProcessor(**_square(128)),
    ),
    "rf_detr": lambda: (_rf_detr(), hf.RfDetrImageProcessor(**_square(112))),
    "rf_detr_seg": lambda: (_rf_detr(), hf.RfDetrImageProcessor(**_square(112))),
}


def auto_class(family):
    return hf.AutoModelForInstanceSegmentation if family.endswith("_seg") else hf.AutoModelForObjectDetection


def save_checkpoint(family, folder):
    config, processor = FAMILIES[family]()
    config.update({"id2label": LABELS, "label2id": None, "decoder_layers": 2, "num_queries": 20})
    torch.manual_seed(0)
    network = auto_class(family).from_config(config)
    for parameter in network.parameters():  # several start at zero, and would give every query one answer
        torch.nn.init.normal_(parameter, std=parameter[0].numel() ** -0.5) if parameter.ndim > 1 else None
    network.save_pretrained(folder / family)
    processor.save_pretrained(folder / family)
    return folder / family


def save_segmenter(folder):
    widths = [8, 16, 32, 64]
    backbone = hf.Sam2HieraDetConfig(
        hidden_size=8, embed_dim_per_stage=widths, blocks_per_stage=[1, 2, 2, 2], global_attention_blocks=[4]
    )
    config = hf.Sam2Config(
        vision_config=hf.Sam2VisionConfig(
            backbone_config=backbone, backbone_channel_list=widths[::-1], fpn_hidden_size=32
        ),
        prompt_encoder_config=hf.Sam2PromptEncoderConfig(hidden_size=32),
        mask_decoder_config=hf.Sam2MaskDecoderConfig(hidden_size=32, mlp_dim=32, num_attention_heads=2),
    )
    torch.manual_seed(0)
    hf.Sam2Model(config).save_pretrained(folder / "sam")
    return folder / "sam"
