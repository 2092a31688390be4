"""Pipelines and models of diffusers on the command line, from their configs."""

import re

import pytest
import torch

from analyzer import Estimate
from benchmarks.oracle import reference_macs
from benchmarks.pipelines import write
from tests.real_pipelines import real_pipeline, run_for_real

diffusers = pytest.importorskip("diffusers")
transformers = pytest.importorskip("transformers")


@pytest.fixture
def small(cli):
    return lambda name: write(cli.folder, name, small=True).name


TEXT = {"prompt": ["a cat", "a dog"], "height": 16, "width": 32}
SIZES = "--batch 2 --resolution 16x32"
CALLS = {
    "sd15": (SIZES, TEXT),
    "sdxl": (f"{SIZES} --arg guidance_scale=0", {**TEXT, "guidance_scale": 0}),
    "flux": (f"{SIZES} --seq 9", {**TEXT, "max_sequence_length": 9}),
    "sd3": (f"{SIZES} --seq 9", {**TEXT, "max_sequence_length": 9}),
    "pixart": (SIZES, {**TEXT, "use_resolution_binning": False, "clean_caption": False}),
    "wan": (f"{SIZES} --seq 9 --frames 5", {**TEXT, "max_sequence_length": 9, "num_frames": 5}),
    "cogvideox": (f"{SIZES} --frames 5", {**TEXT, "num_frames": 5}),
    "dit": ("--batch 2", {"class_labels": [1, 2]}),
    "ddpm": ("--batch 2", {"batch_size": 2}),
}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", CALLS)
def test_a_small_pipeline_equals_a_real_run(cli, small, name):
    options, kwargs = CALLS[name]
    index = cli.folder / small(name) / "model_index.json"
    # UniPC has an einsum over one term, which torch runs as a multiplication, and its counter then takes for free.
    index.write_text(index.read_text().replace("UniPCMultistep", "FlowMatchEulerDiscrete"))
    report = cli.report(f"{name} --steps 5 {options} --strict")
    pipeline, modules = real_pipeline(cli.folder / name)
    assert report.macs == run_for_real(pipeline, modules, num_inference_steps=5, **kwargs)
    assert report.params == sum(weight.numel() for weight in modules.parameters())


def test_the_defaults_are_the_pipelines_and_are_printed(cli, small):
    report = cli.report(f"{small('sdxl')} --arg unet.sample_size=4")
    assert "num_inference_steps=50 guidance_scale=5.0" in cli.last.out and "Output: 1x3x8x8" in cli.last.out
    assert {row.name: row.calls for row in report.modules}["unet"] == 50
    assert all(line.startswith("flop-analyzer: note:") for line in cli.last.err.splitlines())


@pytest.mark.parametrize(
    ("kind", "calls"),
    [
        ("DDIMScheduler", 4),
        ("DPMSolverMultistepScheduler", 4),
        ("UniPCMultistepScheduler", 4),
        ("LCMScheduler", 4),
        ("HeunDiscreteScheduler", 2 * 4 - 1),
    ],
)
def test_schedulers(cli, small, kind, calls):
    report = cli.report(f"{small('sdxl')} --steps 4 --arg scheduler=[diffusers,{kind}] --strict")
    assert {row.name: row.calls for row in report.modules}["unet"] == calls


def test_an_estimate_and_a_dtype(cli, small):
    params = cli.report(f"{small('flux')} --steps 1").params
    assert cli("estimate flux --steps 2 --gpu h100 --dtype bf16 --strict -o e.json").status == 0
    assert Estimate.load("e.json").report.memory.params == 2 * params


def test_a_part_can_be_left_out(cli, small):
    report = cli.report(f"{small('sd15')} --steps 1 --arg safety_checker=None")
    assert {name for name in report.by_module() if "." not in name} == {"", "vae", "text_encoder", "unet"}


def test_advice_on_what_the_pipelines_own_code_needs(cli, small):
    cli.report(f"{small('flux')} --steps 1 --resolution 16 --seq 9 --arg true_cfg_scale=4")
    assert "true_cfg_scale has no effect" in cli.last.err
    assert "text_encoder_2 that was left out" in cli.error("flux --arg text_encoder_2=None")
    advice = re.search(r"--arg \S+\]", cli.error(f"{small('pixart')} --steps 1"))[0]
    assert cli(f"pixart --steps 1 {advice}").status == 0


def test_the_resolution_holds_for_a_pipeline_that_would_choose_its_own(cli, small):
    index = cli.folder / small("flux") / "model_index.json"
    index.write_text(index.read_text().replace("FluxPipeline", "FluxKontextPipeline"))
    assert "Output: 1x3x16x32" in cli("flux --steps 1 --seq 9 --resolution 16x32").out


def test_a_pipeline_that_takes_an_image(cli, small):
    index = cli.folder / small("sdxl") / "model_index.json"
    index.write_text(index.read_text().replace("XLPipeline", "XLImg2ImgPipeline"))
    report = cli.report("sdxl --steps 10 --resolution 16x32 --arg strength=0.5")
    assert {row.name: row.calls for row in report.modules}["unet"] == 5 and report.total(module="vae.encoder") > 0
    assert "Output: 1x3x16x32" in cli.last.out


@pytest.mark.parametrize(
    ("part", "options", "times"),
    [
        ("sdxl/unet", "", 2),  # with and without the prompt
        ("flux/transformer", "--seq 512", 1),
        ("sd3/transformer", "", 2),
        ("pixart/transformer", "", 2),
        ("wan/transformer", "--frames 5", 2),
        ("cogvideox/transformer", "", 2),
    ],
)
def test_a_lone_denoiser_costs_what_a_step_does(cli, small, part, options, times):
    name, denoiser = part.split("/")
    small(name)
    # A lone model takes its autoencoder to divide by 8, as those for video do. The small one for images divides by 2.
    size = {"wan": "64x128 --frames 5", "cogvideox": "64x128"}.get(name, "16x32")
    step = cli.report(f"{name} --steps 2 --resolution {size}").total(module=denoiser) // 2
    assert cli.report(f"{part} --resolution 64x128 {options} --strict").macs * times == step


def test_a_lone_autoencoder_and_a_training_step(cli, small):
    file = f"{small('dit')}/vae/config.json"
    vae = diffusers.AutoencoderKL.from_config(diffusers.AutoencoderKL.load_config(file))
    assert cli.report(f"{file} --resolution 8x12").macs == reference_macs(vae, (torch.ones(1, 3, 8, 12),), {})
    report = cli.report("dit/transformer --train --arg num_layers=1")
    assert report.memory.gradients == 4 * report.params


def test_a_hub_id_is_asked_for_configs_only(cli, small, monkeypatch):
    import huggingface_hub

    asked = []

    def download(repo, name, revision):
        asked.append((repo, name, revision))
        if not (file := cli.folder / "sdxl" / name).is_file():
            raise huggingface_hub.errors.EntryNotFoundError(name)
        return str(file)

    expected = cli.report(f"{small('sdxl')} --steps 1").macs
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    fetch = transformers.PretrainedConfig.get_config_dict.__func__
    absent = classmethod(lambda cls, name, **more: ({}, {}) if name == "org/xl" else fetch(cls, name, **more))
    monkeypatch.setattr(transformers.PretrainedConfig, "get_config_dict", absent)
    assert cli.report("hf:org/xl@v2 --steps 1").macs == expected
    assert all(re.fullmatch(r"org/xl \S*(index|config)\.json v2", " ".join(request)) for request in asked)


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("sdxl --seq 5", "pads every prompt"),
        ("sdxl --frames 5", "makes no video"),
        ("sdxl --seconds 5", "makes no audio"),
        ("sdxl --train", "without gradients"),
        ("sdxl --tracer fx", "cannot follow"),
        ("sdxl --input 1x4", "makes its own inputs"),
        ("sdxl --generate 4", "only models of transformers"),
        ("sdxl --revision v2", "not on the hub"),
        ("sdxl --resolution 20", "divisible by 8"),
        ("sdxl --arg guidance_scal=1", "did you mean 'guidance_scale'"),
        ("sdxl --arg unte.sample_size=1", "no component named 'unte'"),
        ("sdxl --arg unet.sample_sise=1", "did you mean 'sample_size'"),
        ("sdxl --steps 2 --arg num_inference_steps=3", "keep one"),
        ("sdxl --batch 2 --arg prompt=cat", "--arg prompt sets the batch"),
        ("sdxl --arg num_inference_steps=1000000", "over the limit"),
        ("sdxl --arg unet=[my_unet,Net]", "never run"),
        ("sdxl --arg image_encoder=[transformers,CLIPVisionModel]", "no image_encoder/config.json"),
        ("sdxl/unet --steps 2", "not a pipeline"),
        ("sdxl/vae --seq 2", "takes no text"),
        ("sdxl/scheduler/scheduler_config.json", "is no model"),
        ("profile sdxl", "a function"),
    ],
)
def test_refusals(cli, small, line, cause):
    small("sdxl")
    assert cause in cli.error(line)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("{", "not JSON"),
        ("{}", "names no class"),
        ("[]", "no fields"),
        ('{"_class_name": ["own", "Pipe"]}', "never run"),
    ],
)
def test_a_bad_index(cli, text, cause):
    cli.write("bad/model_index.json", text)
    assert cause in cli.error("bad")


def test_a_factory_may_give_a_pipeline(cli, small):
    cli.write(
        "own.py",
        """
        from diffusers import DDPMPipeline, DDPMScheduler, UNet2DModel

        def build():
            return DDPMPipeline(UNet2DModel.from_config(UNet2DModel.load_config("ddpm/unet")), DDPMScheduler())

        def with_inputs():
            return build(), {"batch_size": 2, "num_inference_steps": 7}
        """,
    )
    step = cli.report(f"{small('ddpm')}/unet").macs
    assert cli.report("own.py:build --steps 3").macs == 3 * step
    assert cli.report("own.py:with_inputs").macs == 2 * 7 * step
    assert cli.report("own.py:with_inputs --steps 3").macs == 2 * 3 * step
