//! A Service's `shunt/` annotations. One that cannot be read counts as absent.

use itertools::Itertools;
use smol_str::SmolStr;

use super::values::Validator;
use crate::config::{Delivery, Scheduler};
use crate::input::limits;
use crate::source::wire;
use crate::state::{Annotations, Share};

const PREFIX: &str = "shunt/";

/// `None` if the Service has none of ours.
pub(super) fn annotations(meta: &wire::Meta) -> Option<Box<Annotations>> {
    let ours = meta.annotations.iter().filter_map(|(key, value)| {
        let (prefix, name) = key.trim().split_at_checked(PREFIX.len())?;
        prefix.eq_ignore_ascii_case(PREFIX).then(|| (name.to_ascii_lowercase(), value.trim()))
    });
    let ours = ours.into_group_map();
    if ours.is_empty() {
        return None;
    }
    let mut read = Annotations { uid: meta.uid.as_str().into(), ..Annotations::default() };
    let mut check = Validator::default();
    for (name, values) in ours.into_iter().sorted() {
        let outcome = match values.iter().all_equal_value() {
            Ok(value) => set(&mut read, &name, value),
            Err(_) => Err("is given twice, in different letter case".into()),
        };
        if let Err(why) = outcome {
            let name = name.chars().take(63).flat_map(char::escape_debug).format("");
            check.skip::<()>(&format!("annotation {PREFIX}{name}"), values[0], why);
        }
    }
    read.problems = check.finish();
    Some(Box::new(read))
}

/// The error ends a sentence that begins with the annotation and "which".
fn set(annotations: &mut Annotations, name: &str, value: &str) -> Result<(), String> {
    match name {
        "scheduler" => annotations.scheduler = Some(scheduler(value)?),
        "eject" => annotations.eject = Some(switch(value)?),
        "forwarding" => annotations.forwarding = Some(forwarding(value)?),
        "split" => annotations.split = split(value)?,
        _ => return Err("is not an annotation that shunt knows".into()),
    }
    Ok(())
}

fn scheduler(name: &str) -> Result<Scheduler, String> {
    Scheduler::named(name)
        .ok_or_else(|| format!("is not one of {}", Scheduler::NAMED.iter().format(", ")))
}

fn switch(text: &str) -> Result<bool, &'static str> {
    text.to_ascii_lowercase().parse().map_err(|_| "is neither true nor false")
}

fn forwarding(name: &str) -> Result<Delivery, &'static str> {
    let named = Delivery::ALL.into_iter().find(|it| it.name().eq_ignore_ascii_case(name));
    named.ok_or("is neither nat nor direct")
}

fn split(text: &str) -> Result<Box<[Share]>, String> {
    let items = text.split([',', '\n']).map(str::trim).filter(|item| !item.is_empty());
    let shares: Vec<Share> = items.take(limits::SPLIT_SERVICES + 1).map(share).try_collect()?;
    if shares.len() > limits::SPLIT_SERVICES {
        return Err(format!("names more than {} Services", limits::SPLIT_SERVICES));
    }
    if let Some(twice) = shares.iter().map(|it| &it.service).duplicates().next() {
        return Err(format!("names {twice} twice"));
    }
    if shares.iter().all(|it| it.share == 0) {
        return Err("gives no Service a share above 0".into());
    }
    Ok(shares.into())
}

fn share(item: &str) -> Result<Share, String> {
    let (name, share) = item.split_once('=').ok_or("is not a list of SERVICE=SHARE")?;
    let service = SmolStr::from(name.trim().to_ascii_lowercase());
    let is_label = |it: char| it.is_ascii_alphanumeric() || it == '-';
    if !(1..=63).contains(&service.len()) || !service.chars().all(is_label) {
        return Err("must name Services of its own namespace, by their names alone".into());
    }
    let share = share.trim().trim_end_matches('%').trim_end().parse().map_err(|_| {
        format!("gives {service} a share that is not a whole number from 0 to {}", u16::MAX)
    })?;
    Ok(Share { service, share })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read(given: &[(&str, &str)]) -> Option<Box<Annotations>> {
        let given = given.iter().map(|(key, value)| (key.to_string(), value.to_string()));
        annotations(&wire::Meta { annotations: given.collect(), ..wire::Meta::default() })
    }

    #[test]
    fn other_owners_annotations_are_not_kept() {
        assert_eq!(read(&[("example.com/shunt", "1"), ("shunt", "1"), ("shunté", "1")]), None);
    }

    #[test]
    fn letter_case_and_spaces_do_not_matter() {
        let clean = read(&[("shunt/scheduler", "round-robin"), ("shunt/split", "a=95,b=5")]);
        let typed =
            [("Shunt/Scheduler", " Round-Robin\r\n"), ("shunt/SPLIT", " A = 95 %\r\nb=5, ")];
        assert_eq!(read(&typed), clean);
        let clean = clean.unwrap();
        assert_eq!(clean.scheduler, Some(Scheduler::RoundRobin));
        assert_eq!(clean.split[1], Share { service: "b".into(), share: 5 });
    }

    #[test]
    fn a_bad_one_counts_as_absent_and_names_its_cause() {
        let many = (0..17).map(|number| format!("s{number}=1")).join(",");
        for (key, value, cause) in [
            ("shunt/scheduler", "rr", "is not one of random, round-robin"),
            ("shunt/scheduler", "default", "is not one of"),
            ("shunt/sheduler\n", "random", "shunt/sheduler \"random\", which is not an annotation"),
            ("shunt/eject", "yes", "is neither true nor false"),
            ("shunt/forwarding", "dsr", "is neither nat nor direct"),
            ("shunt/split", "", "no Service a share above 0"),
            ("shunt/split", "a=0,b=0", "no Service a share above 0"),
            ("shunt/split", "a:1", "SERVICE=SHARE"),
            ("shunt/split", "a=1,b=-1", "gives b a share that is not a whole number"),
            ("shunt/split", "a=99.5,b=0.5", "gives a a share that is not a whole number"),
            ("shunt/split", "a=1,A=2", "names a twice"),
            ("shunt/split", "prod/a=1", "of its own namespace"),
            ("shunt/split", &many, "more than 16"),
        ] {
            let mut found = read(&[(key, value)]).unwrap();
            let problems = std::mem::take(&mut found.problems);
            assert!(matches!(&*problems, [only] if only.contains(cause)), "{problems:?}");
            assert_eq!(*found, Annotations::default());
        }
        let both = read(&[("shunt/split", "a=1"), ("SHUNT/split", "b=1")]).unwrap();
        assert!(both.split.is_empty() && both.problems[0].contains("twice"));
    }
}
