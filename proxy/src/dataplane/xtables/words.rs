//! Reads one rule as `iptables -S` prints it.

pub(super) fn comment_and_target(rule: &str) -> (Option<&str>, Option<&str>) {
    let (mut comment, mut target) = (None, None);
    let mut words = words(rule);
    while let Some(word) = words.next() {
        match word {
            "--comment" => comment = words.next().map(|text| text.trim_start_matches('"')),
            "-j" | "-g" => target = words.next(),
            _ => {}
        }
    }
    (comment, target)
}

/// Splits at the spaces outside quotes. The words keep their quotes and backslashes.
pub(crate) fn words(rule: &str) -> impl Iterator<Item = &str> {
    let (mut quoted, mut escaped) = (false, false);
    rule.split(move |letter| {
        let literal = std::mem::take(&mut escaped);
        match letter {
            '\\' if !literal => escaped = true,
            '"' if !literal => quoted = !quoted,
            _ => {}
        }
        letter == ' ' && !quoted
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_comment_is_never_taken_for_a_target() {
        let rule = r#"-m comment --comment "a \" -j X \\" -j Y"#;
        assert_eq!(comment_and_target(rule).1, Some("Y"));
        assert_eq!(comment_and_target("-m comment --comment -j -g Z").1, Some("Z"));
    }
}
