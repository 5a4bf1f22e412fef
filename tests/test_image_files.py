"""Reading images of any depth, name and light, and preparing them as timm does."""

import io
import zlib

import numpy as np
import pytest
import timm
import torch
import torch.nn.functional as F
from PIL import Image, ImageDraw, ImageOps, TiffImagePlugin
from safetensors.torch import save_file

from fslkit.apply.predict import encoders, inputs
from fslkit.datasets import backbones, pixels, user_images

CPU = torch.device("cpu")
SHADES = np.random.default_rng(0).integers(0, 256, (120, 120)).astype(float)
X, Y = np.meshgrid(*[np.linspace(0, 1, 240)] * 2)


def spoilt(values, value):
    values = values.copy()
    values[0, 0] = value
    return values


@pytest.mark.parametrize(
    "values",
    [
        (SHADES / 255).astype(np.float32),
        (SHADES / 255 * 1.02).astype(np.float32),
        (SHADES / 255 * 7.3).astype(np.float32),
        (SHADES / 255 * 1e-3).astype(np.float32),
        (SHADES * 1.01).astype(np.float32),
        (SHADES / 127.5 - 1).astype(np.float32),
        spoilt(SHADES / 255, np.nan).astype(np.float32),
        spoilt(SHADES / 255, np.inf).astype(np.float32),
        *[(SHADES / 255 * (2**bits - 1)).astype(np.uint16) for bits in (10, 12, 14, 16)],
        spoilt(SHADES * 16, 65535).astype(np.uint16),
        *[(SHADES / 255 * (2**bits - 1)).astype(np.int32) for bits in (8, 20, 24, 31)],
        (SHADES * 8 - 1024).astype(np.int32),
    ],
)
def test_a_deep_tiff_reads_as_its_8_bit_twin(values, tmp_path):
    Image.fromarray(values).save(tmp_path / "deep.tif")
    read = user_images.read_photo(tmp_path / "deep.tif", 120)[0].numpy()
    assert np.abs(read - SHADES).ravel()[1:].max() <= 6


def test_an_unsigned_32_bit_tiff_does_not_wrap_round(tmp_path):
    path = tmp_path / "deep.tif"
    Image.fromarray((SHADES * 0x01010101).astype(np.uint32).view(np.int32)).save(path)
    signed = np.array([TiffImagePlugin.SAMPLEFORMAT, 3, 1, 0, 2, 0], "<u2").tobytes()  # Pillow writes no other
    path.write_bytes(path.read_bytes().replace(signed, signed[:8] + b"\1\0\0\0"))
    assert np.array_equal(user_images.read_photo(path, 120)[0], SHADES)


def test_14_bit_colour_is_not_dark(tmp_path):
    path = tmp_path / "deep.tif"
    Image.fromarray((SHADES * 64).astype(np.uint16).repeat(3, 1)).save(path, tiffinfo={277: 1})
    for tag, kind, old, new in [(256, 4, 360, 120), (262, 3, 1, 2), (277, 3, 1, 3)]:  # width, RGB, three samples
        before, after = (np.array([tag, kind, 1, 0, value, 0], "<u2").tobytes() for value in (old, new))
        path.write_bytes(path.read_bytes().replace(before, after))
    assert np.abs(user_images.read_photo(path, 120).numpy() - SHADES).max() <= 4


def saved(image, kind, **options):
    file = io.BytesIO()
    image.save(file, kind, **options)
    return file.getvalue()


def chunk(kind, data):
    return len(data).to_bytes(4) + kind + data + zlib.crc32(kind + data).to_bytes(4)


def orientation(value):
    exif = Image.Exif()
    exif[0x0112] = value
    return exif


LONG = zlib.compress(bytes(3_000_000))
METADATA = {
    "editing history": chunk(b"iTXt", b"XML:com.adobe.xmp\0\1\0\0\0" + LONG),
    "long comment": chunk(b"zTXt", b"Comment\0\0" + LONG),
    "large colour profile": chunk(b"iCCP", b"printer\0\0" + LONG),
    "many comments": chunk(b"zTXt", b"Comment\0\0" + zlib.compress(bytes(1_000_000))) * 70,
    "wrong checksum": chunk(b"tEXt", b"Title\0a ring")[:-4] + bytes(4),
    "short resolution": chunk(b"pHYs", b"\0"),
}


@pytest.mark.parametrize("place", [33, -12], ids=["before the pixels", "after them"])
@pytest.mark.parametrize("metadata", METADATA)
def test_a_png_reads_the_same_with_any_metadata(metadata, place, tmp_path):
    palette = Image.fromarray(SHADES[:8].astype(np.uint8)).quantize(4)
    clean = saved(palette, "PNG", transparency=0, exif=orientation(6))
    (tmp_path / "clean.png").write_bytes(clean)
    (tmp_path / "edited").write_bytes(clean[:place] + METADATA[metadata] + clean[place:])
    expected, found = pixels.load(tmp_path / "clean.png"), pixels.load(tmp_path / "edited")
    assert (found.size, found.mode, found.tobytes()) == ((8, 120), "RGBA", expected.tobytes())
    assert pixels.is_image(tmp_path / "edited")


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP"])
def test_broken_exif_costs_no_image_and_a_sound_orientation_is_kept(kind, tmp_path):
    image, exif = Image.new("RGB", (8, 6)), orientation(6)
    exif[0x010F] = "abc"
    wrong_type = exif.tobytes().replace(b"\x01\x0f\0\2", b"\x01\x1a\0\2")  # the resolution, as text
    for content, size in [(b"Exif\0\0no TIFF header", (8, 6)), (wrong_type, (6, 8))]:
        (tmp_path / "photo").write_bytes(saved(image, kind, exif=content))
        assert pixels.load(tmp_path / "photo").size == size


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "TIFF", "WEBP"])
def test_every_orientation_is_undone_once(kind, tmp_path):
    for value in range(1, 9):
        content = saved(Image.fromarray(SHADES[:6, :8].astype(np.uint8)), kind, exif=orientation(value))
        (tmp_path / "photo").write_bytes(content)
        expected = ImageOps.exif_transpose(Image.open(io.BytesIO(content))).convert("RGB")
        assert np.array_equal(pixels.load(tmp_path / "photo"), expected)


def shape(filled, ink, paper):
    image = Image.new("L", (240, 240), 255)
    ImageDraw.Draw(image).ellipse((60, 50, 190, 170), outline=0, fill=0 if filled else None, width=6)
    return ink + (paper - ink) * np.asarray(image, float) / 255


@pytest.mark.parametrize(
    ("ink", "paper", "filled"),
    [(30, 230, False), (30, 230, True), (130, 220, False), (230, 70, False), (230, 70, True)],
    ids=["pen", "filled with pen", "pencil", "chalk", "filled with chalk"],
)
@pytest.mark.parametrize(
    "light",
    [1 - 0.45 * X, 1 - 0.35 * (X + Y), 1 - 0.9 * ((X - 0.5) ** 2 + (Y - 0.5) ** 2), 1 - 0.45 * (X + 0.4 * Y > 1.05)],
    ids=["slope", "steep", "vignette", "hard shadow"],
)
def test_uneven_light_is_not_ink(light, ink, paper, filled):
    noise = np.random.default_rng(0).normal(0, 2, X.shape)
    photographed = Image.fromarray((shape(filled, ink, paper) * light + noise).clip(0, 255).astype(np.uint8))
    clean = Image.fromarray(shape(filled, 0, 255).astype(np.uint8))
    found = user_images.read_ink(photographed)
    expected = user_images.read_ink(clean).drawing
    assert F.cosine_similarity(1 - found.drawing.flatten(), 1 - expected.flatten(), 0) > 0.95
    assert not found.is_photograph


@pytest.mark.parametrize("ground", ["white", "black"])
def test_a_small_object_on_a_plain_ground_is_a_photograph(ground):
    shaded_ball = Image.radial_gradient("L").resize((50, 50))
    photo = Image.new("L", (200, 200), ground)
    photo.paste(shaded_ball, (75, 75))
    assert user_images.read_ink(photo).is_photograph


def test_empty_paper_in_shadow_is_blank():
    shades = 70 * (1 - 0.45 * X) + np.random.default_rng(0).normal(0, 3, X.shape)
    with pytest.raises(ValueError, match="is blank"):
        user_images.read_ink(Image.fromarray(shades.astype(np.uint8)))


def test_a_grey_shape_that_touches_the_border_is_no_shadow():
    black, grey = Image.new("L", (90, 90), 255), Image.new("L", (90, 90), 255)
    for image, shade in [(black, 0), (grey, 150)]:
        ImageDraw.Draw(image).polygon([(20, 89), (45, 10), (70, 89)], fill=shade)
    torch.testing.assert_close(user_images.read_ink(grey).drawing, user_images.read_ink(black).drawing)


def test_a_file_given_by_name_is_known_by_its_content(tmp_path):
    names = ["a.pgm", "b.jpe", "c.download", ".d.png"]
    for name in names:
        Image.new("L", (9, 9)).save(tmp_path / name, "PPM" if name == "a.pgm" else "JPEG")
    (tmp_path / "notes.txt").write_text("no image")
    given = [tmp_path / name for name in [*names, "notes.txt"]]
    with pytest.warns(inputs.ImageWarning, match=r"known format: [^,]*notes\.txt\.$"):
        assert inputs.gather_images(given) == given[:4]


@pytest.mark.parametrize(
    "name",
    [
        "resnet10t.c3_in1k",
        "tf_mobilenetv3_small_minimal_100.in1k",  # bilinear, with another mean
        "vit_tiny_patch16_224.augreg_in21k_ft_in1k",  # its authors' checkpoint has a loader of its own
    ],
)
def test_features_of_files_are_timms_own(name, tmp_path, monkeypatch, no_data):
    model = timm.create_model(name, num_classes=0).eval()
    save_file(model.state_dict(), tmp_path / "model.safetensors")
    monkeypatch.setattr(backbones, "_weights_file", lambda repository: str(tmp_path / "model.safetensors"))
    photo = Image.fromarray(np.random.default_rng(0).integers(0, 256, (12, 17, 3), np.uint8)).resize((1300, 700))
    photo.save(tmp_path / "photo.bmp")
    with torch.no_grad():
        expected = model(timm.data.create_transform(**timm.data.resolve_model_data_config(model))(photo)[None])
    encoder = encoders.Photographs(backbones.find(name), CPU)
    found = encoder.features(encoder.read(tmp_path / "photo.bmp").pixels[None])
    torch.testing.assert_close(found, expected, rtol=1e-3, atol=1e-4 * expected.abs().max().item())


def test_a_head_of_no_outputs_is_taken_off(monkeypatch):
    faulty = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(12, 1))
    faulty[1].out_features = 0
    monkeypatch.setattr(timm, "create_model", lambda *_, **__: faulty)
    monkeypatch.setattr(backbones, "_weights_file", str)
    assert backbones.from_timm("resnet18").load()(torch.rand(1, 3, 2, 2)).shape == (1, 12)


def test_the_cache_tells_preprocessings_apart(tmp_path, monkeypatch, no_data):
    monkeypatch.setattr(backbones, "_pretrained", lambda name, config: torch.nn.ConstantPad2d(1, config.mean[0]))
    Image.fromarray(SHADES.astype(np.uint8)).save(tmp_path / "photo.png")
    usual = backbones.find("resnet18", 32)
    other = backbones.TimmModel(usual.name, usual.preprocessing | {"mean": (0, 0, 0)})
    first, second = (backbones.extract(each.backbone(""), [tmp_path / "photo.png"]) for each in (usual, other))
    assert first.shape == second.shape and not torch.equal(first, second)


def test_a_backbone_whose_input_is_not_square_gets_that_shape(monkeypatch, no_data):
    monkeypatch.setattr(backbones, "_pretrained", lambda name, config: torch.nn.Flatten())
    model = backbones.TimmModel("resnet18", {"input_size": (3, 8, 6)})
    assert backbones.extract(model.backbone(""), torch.zeros(1, 3, 9, 9, dtype=torch.uint8)).shape == (1, 3 * 8 * 6)


def test_a_long_strip_is_cropped_before_it_is_scaled_up():
    encoder = encoders.Photographs(backbones.find("resnet18"), CPU)
    assert encoder.read(Image.new("L", (60_000, 1))).pixels.shape == (3, 224, 224)


def test_other_libraries_names_are_taken_or_answered():
    dino = backbones.find("facebook/dinov2-small")
    assert (dino.name, dino.preprocessing["input_size"]) == ("vit_small_patch14_dinov2.lvd142m", (3, 224, 224))
    assert all(timm.get_pretrained_cfg(name) for name in backbones._DINOV2.values())
    assert backbones.from_timm("hf-hub:timm/resnet18.a1_in1k").key == backbones.from_timm("resnet18").key
    with pytest.raises(ValueError, match="Did you mean resnet50"):
        backbones.from_timm("microsoft/resnet-50")
