//! The request that an ordered reply is for, and how another differs from it.

use std::fmt;

use serde::{Deserialize, Serialize};

use crate::mask::mask;
use crate::{Conversation, Role};

pub(crate) const WILDCARD: &str = "{*}";
/// How many characters are shown before and after the place of a difference.
const SHOWN_BEFORE: usize = 60;
const SHOWN_AFTER: usize = 140;

/// What a request must show to get an [ordered reply](crate::Reply::expecting). A part that is not
/// set may be anything.
///
/// A text must match whole. In it `{*}` stands for any text, and absolute paths, durations, process
/// ids and the like do not count; the crate's README lists them.
#[derive(Clone, Debug, Default, Deserialize, PartialEq, Serialize)]
#[serde(default, deny_unknown_fields)]
#[must_use]
pub struct Expect {
    #[serde(skip_serializing_if = "Option::is_none")]
    user: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    step: Option<usize>,
    #[serde(skip_serializing_if = "Option::is_none")]
    tool_results: Option<Vec<String>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    model: Option<String>,
}

impl Expect {
    /// Any request.
    pub fn new() -> Self {
        Self::default()
    }

    /// The [latest text from the user](Conversation::user_text).
    pub fn user(self, text: impl Into<String>) -> Self {
        Self { user: Some(text.into()), ..self }
    }

    /// The [step](Conversation::step).
    pub fn step(self, step: usize) -> Self {
        Self { step: Some(step), ..self }
    }

    /// The [latest tool results](Conversation::tool_results), in the order of their calls.
    pub fn tool_results(self, results: impl IntoIterator<Item = impl Into<String>>) -> Self {
        Self { tool_results: Some(results.into_iter().map(Into::into).collect()), ..self }
    }

    /// The model asked for.
    pub fn model(self, model: impl Into<String>) -> Self {
        Self { model: Some(model.into()), ..self }
    }

    /// What this conversation shows, with each text passed through `scrub`.
    #[cfg(feature = "record")]
    pub(crate) fn of(seen: &Conversation, scrub: impl Fn(&str) -> String) -> Self {
        let expect = Self::new().user(scrub(seen.user_text())).step(seen.step());
        expect.tool_results(results(seen).into_iter().map(&scrub)).model(scrub(&seen.model))
    }

    pub(crate) fn is_met(&self, seen: &MaskedRequest) -> bool {
        // The step costs least, and rules out most of a long script.
        self.step.is_none_or(|step| step == seen.step) && self.differences(seen).is_empty()
    }

    /// How the request differs from this, the most important difference first.
    pub(crate) fn differences(&self, seen: &MaskedRequest) -> Vec<Difference> {
        let mut found = Vec::new();
        found.extend(self.user.as_ref().and_then(|user| seen.user.against(user, Part::User)));
        found.extend(self.step.and_then(|step| unequal(Part::Step, step, seen.step)));
        if let Some(expected) = &self.tool_results {
            found.extend(unequal(Part::ResultCount, expected.len(), seen.results.len()));
            for (index, (expected, got)) in expected.iter().zip(&seen.results).enumerate() {
                found.extend(got.against(expected, Part::Result(index + 1)));
            }
        }
        found.extend(self.model.as_ref().and_then(|model| seen.model.against(model, Part::Model)));
        found
    }
}

/// The latest tool results in the order of their calls. An agent may have sent them in the order in which the calls
/// ended.
fn results(seen: &Conversation) -> Vec<&str> {
    let reply = seen.messages.iter().rfind(|message| message.role == Role::Assistant);
    let calls = reply.map_or(&[][..], |reply| &reply.tool_calls);
    let mut results: Vec<_> = seen.tool_results().iter().collect();
    results.sort_by_key(|result| calls.iter().position(|call| call.id == result.call_id));
    results.into_iter().map(|result| result.content.as_str()).collect()
}

/// A request, masked once for all the expectations that it is held to.
pub(crate) struct MaskedRequest<'a> {
    user: Text<'a>,
    step: usize,
    results: Vec<Text<'a>>,
    model: Text<'a>,
}

impl<'a> MaskedRequest<'a> {
    pub(crate) fn of(seen: &'a Conversation) -> Self {
        Self {
            user: Text::new(seen.user_text()),
            step: seen.step(),
            results: results(seen).into_iter().map(Text::new).collect(),
            model: Text::new(&seen.model),
        }
    }
}

struct Text<'a> {
    plain: &'a str,
    masked: String,
}

impl<'a> Text<'a> {
    fn new(plain: &'a str) -> Self {
        Self { plain, masked: mask(plain) }
    }

    fn against(&self, pattern: &str, part: Part) -> Option<Difference> {
        // A wildcard in the middle of a path or a duration fits only the plain text.
        first_difference(pattern, self.plain)?;
        let pattern = mask(pattern);
        let (in_pattern, in_text) = first_difference(&pattern, &self.masked)?;
        let (expected, got) = (around(&pattern, in_pattern), around(&self.masked, in_text));
        Some(Difference { part, alike: in_pattern, expected, got })
    }
}

/// Where `text` stops fitting `pattern`, as a place in each.
fn first_difference(pattern: &str, text: &str) -> Option<(usize, usize)> {
    let (mut in_pattern, mut in_text) = (0, 0);
    for piece in pattern.split(WILDCARD) {
        let rest = &text[in_text..];
        let (is_first, is_last) = (in_pattern == 0, in_pattern + piece.len() == pattern.len());
        let place = match (is_first, is_last) {
            (true, true) => (rest == piece).then_some(0),
            (true, false) => rest.starts_with(piece).then_some(0),
            (false, true) => rest.strip_suffix(piece).map(str::len),
            (false, false) => rest.find(piece),
        };
        let Some(place) = place else {
            let place = if is_first { 0 } else { place_of_longest_start(piece, rest) };
            let pairs = piece.chars().zip(rest[place..].chars());
            let alike: usize = pairs.take_while(|(a, b)| a == b).map(|(a, _)| a.len_utf8()).sum();
            return Some((in_pattern + alike, in_text + place + alike));
        };
        in_pattern += piece.len() + WILDCARD.len();
        in_text += place + piece.len();
    }
    None
}

/// Where `text` has the most of the start of `piece`.
fn place_of_longest_start(piece: &str, text: &str) -> usize {
    let start = |length| &piece[..piece.floor_char_boundary(length)];
    let (mut found, mut missing) = (0, piece.len() + 1);
    while missing - found > 1 {
        let middle = found.midpoint(missing);
        if text.contains(start(middle)) { found = middle } else { missing = middle }
    }
    text.find(start(found)).unwrap_or(0)
}

fn around(text: &str, place: usize) -> String {
    let start = text[..place].char_indices().nth_back(SHOWN_BEFORE).map_or(0, |(start, _)| start);
    let end =
        text[place..].char_indices().nth(SHOWN_AFTER).map_or(text.len(), |(end, _)| place + end);
    let more = |is_cut| if is_cut { "…" } else { "" };
    format!("{}{:?}{}", more(start > 0), &text[start..end], more(end < text.len()))
}

fn unequal(part: Part, expected: usize, got: usize) -> Option<Difference> {
    let texts = (expected != got).then(|| (expected.to_string(), got.to_string()));
    texts.map(|(expected, got)| Difference { part, alike: 0, expected, got })
}

#[derive(Clone, Copy, PartialEq)]
enum Part {
    User,
    Step,
    ResultCount,
    Result(usize),
    Model,
}

pub(crate) struct Difference {
    part: Part,
    /// How many bytes agree before it.
    alike: usize,
    expected: String,
    got: String,
}

/// Least for the expectation that the request was most likely meant to meet.
pub(crate) fn distance(differences: &[Difference]) -> impl Ord + use<> {
    let differs = |part| differences.iter().any(|difference| difference.part == part);
    let alike = differences.first().map(|difference| difference.alike);
    (differs(Part::User), differs(Part::Step), differences.len(), std::cmp::Reverse(alike))
}

impl fmt::Display for Difference {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.part {
            Part::User => f.write_str("the user's text"),
            Part::Step => f.write_str("the step"),
            Part::ResultCount => f.write_str("the number of tool results"),
            Part::Result(number) => write!(f, "tool result {number}"),
            Part::Model => f.write_str("the model"),
        }?;
        write!(f, " differs\n  expected: {}\n  got:      {}", self.expected, self.got)
    }
}
