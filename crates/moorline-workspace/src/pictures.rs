//! Admits only the pictures that providers take, since one that they refuse fails every later request.

use base64::{Engine, engine::general_purpose::STANDARD};
use imagesize::ImageType;
use moorline_backend::{Image, ToolOutput};

/// 5 MB in base64.
pub(crate) const MAX_BYTES: usize = 3_750_000;
const MAX_SIDE: usize = 8000;
const MAX_PER_RESULT: usize = 8;

/// By the first bytes of a file.
pub(crate) fn media_type(bytes: &[u8]) -> Option<&'static str> {
    match imagesize::image_type(bytes) {
        Ok(ImageType::Png) => Some("image/png"),
        Ok(ImageType::Jpeg) => Some("image/jpeg"),
        Ok(ImageType::Gif) => Some("image/gif"),
        Ok(ImageType::Webp) => Some("image/webp"),
        _ => None,
    }
}

/// A file's bytes as a picture for a prompt. `None` unless they are PNG, JPEG, GIF or WebP.
///
/// # Errors
/// If the picture is damaged, or larger than providers take.
pub fn picture_of(bytes: &[u8]) -> Result<Option<Image>, BadPicture> {
    media_type(bytes).map(|_| load(bytes).map(|(image, _)| image).map_err(BadPicture)).transpose()
}

/// Why a picture cannot be given to a model.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct BadPicture(String);

/// The picture with a few words on it, or why it cannot be shown.
pub(crate) fn load(bytes: &[u8]) -> Result<(Image, String), String> {
    let media_type = media_type(bytes).ok_or("it is not PNG, JPEG, GIF or WebP")?;
    if bytes.len() > MAX_BYTES {
        return Err("the picture is over 3.75 MB; look at a smaller copy".into());
    }
    let size =
        imagesize::blob_size(bytes).map_err(|error| format!("the picture is damaged: {error}"))?;
    let about = format!("{media_type}, {} by {} pixels", size.width, size.height);
    if [size.width, size.height].iter().any(|side| !(1..=MAX_SIDE).contains(side)) {
        return Err(format!("it is {about}, and a side must be from 1 to {MAX_SIDE}"));
    }
    Ok((Image::new(media_type, STANDARD.encode(bytes)), about))
}

/// Gives a server's pictures their true types, and puts a reason in the place of each bad one.
pub(crate) fn check(output: &mut ToolOutput) {
    for (image, number) in std::mem::take(&mut output.images).into_iter().zip(1..) {
        let base64 = image.base64.replace(char::is_whitespace, "");
        let loaded = match STANDARD.decode(base64) {
            _ if number > MAX_PER_RESULT => Err(format!("only {MAX_PER_RESULT} are shown")),
            Ok(bytes) => load(&bytes),
            Err(error) => Err(format!("it is not base64: {error}")),
        };
        match loaded {
            Ok((image, _)) => output.images.push(image),
            Err(why) => output.text += &format!("\n[picture {number} is not shown: {why}]"),
        }
    }
}
