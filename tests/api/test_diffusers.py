"""A Stable Diffusion pipeline, with random weights, runs with its U-Net and its VAE compiled."""

import pytest
import torch

import refcompiler
from refcompiler import Input

diffusers = pytest.importorskip("diffusers")
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def tiny_pipeline():
    blocks = {"block_out_channels": (16, 32), "norm_num_groups": 4, "layers_per_block": 1}
    unet = diffusers.UNet2DConditionModel(
        sample_size=8,
        down_block_types=("CrossAttnDownBlock2D", "DownBlock2D"),
        up_block_types=("UpBlock2D", "CrossAttnUpBlock2D"),
        cross_attention_dim=16,
        attention_head_dim=2,
        **blocks,
    )
    vae = diffusers.AutoencoderKL(
        down_block_types=["DownEncoderBlock2D"] * 2,
        up_block_types=["UpDecoderBlock2D"] * 2,
        **blocks,
    )
    scheduler = diffusers.DDIMScheduler(steps_offset=1, clip_sample=False)
    unused = dict.fromkeys(["text_encoder", "tokenizer", "safety_checker", "feature_extractor"])
    parts = {"unet": unet.eval(), "vae": vae.eval(), "scheduler": scheduler, **unused}
    return diffusers.StableDiffusionPipeline(**parts, requires_safety_checker=False).to(DEVICE)


def latents(batch):
    return Input(
        min_shape=(batch, 4, 8, 8), opt_shape=(batch, 4, 8, 8), max_shape=(batch, 4, 16, 16)
    )


@pytest.mark.slow
def test_a_pipeline_runs_on_one_engine_each_at_two_sizes(tmp_path):
    pipe = tiny_pipeline()
    prompts = torch.randn(2, 1, 5, 16, device=DEVICE)

    def images():
        return [
            pipe(
                prompt_embeds=prompts[0],
                negative_prompt_embeds=prompts[1],
                height=height,
                width=width,
                num_inference_steps=3,
                guidance_scale=2,
                generator=torch.Generator().manual_seed(0),
                output_type="pt",
            ).images
            for height, width in ((16, 16), (32, 24))
        ]

    expected = images()
    # Where a side is odd, the U-Net passes its upsamplers a size in place of a factor.
    with pytest.warns(refcompiler.RefCompilerWarning, match="refuses .* max_variants=1"):
        unet = refcompiler.compile(
            pipe.unet,
            inputs=[latents(2), torch.tensor(1, device=DEVICE)],
            kwarg_inputs={"encoder_hidden_states": prompts[:, 0], "return_dict": False},
            require_full_compilation=True,
            max_variants=1,
        )
    decoder = refcompiler.compile(
        pipe.vae.decoder, inputs=[latents(1)], require_full_compilation=True
    )
    for module in (unet, decoder):
        assert [len(variant.summary.segments) for variant in module.variants()] == [1]
    refcompiler.save(unet, tmp_path / "unet.rcm")
    pipe.vae.decoder = decoder
    for pipe.unet in (unet, refcompiler.load(tmp_path / "unet.rcm")):
        torch.testing.assert_close(images(), expected, atol=1e-2, rtol=0)  # 2.5 levels of 255
