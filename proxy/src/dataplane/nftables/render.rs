//! The plan as a script for `nft -f`.

use std::fmt::{self, Write};

use super::layout::{RuleOptions, TABLE, TableContents};
use super::model::{Chain, DataType, Element, Set, keyword};
use crate::config::DataplaneSettings;
use crate::net::Family;
use crate::plan::Plan;

/// The tables of one family or of all.
pub(crate) fn render(plan: &Plan, settings: &DataplaneSettings, only: Option<Family>) -> String {
    let options = RuleOptions::plain(settings);
    let tables = fmt::from_fn(|out| {
        for family in Family::ALL.into_iter().filter(|family| only.is_none_or(|f| f == *family)) {
            let Some(contents) = TableContents::of(plan, family, options.tags) else { continue };
            writeln!(out, "table {} {TABLE} {{", keyword(family))?;
            for set in contents.use_counts.all_sets() {
                write_set(out, &set.definition(family), &contents.elements(set), family)?;
            }
            for chain in &contents.table(options).chains {
                write_chain(out, chain, family)?;
            }
            writeln!(out, "}}")?;
        }
        Ok(())
    });
    tables.to_string()
}

fn write_set(out: &mut impl Write, set: &Set, elements: &[Element], family: Family) -> fmt::Result {
    let kind = if set.data == DataType::None { "set" } else { "map" };
    writeln!(out, "\t{kind} {} {{\n\t\t{}", set.name, set.type_text(family))?;
    if let Some(size) = set.dynamic_size {
        writeln!(out, "\t\tsize {size}\n\t\tflags dynamic,timeout")?;
    }
    if !elements.is_empty() {
        writeln!(out, "\t\telements = {{")?;
        for element in elements {
            writeln!(out, "\t\t\t{},", set.element_text(element, family))?;
        }
        writeln!(out, "\t\t}}")?;
    }
    writeln!(out, "\t}}")
}

fn write_chain(out: &mut impl Write, chain: &Chain, family: Family) -> fmt::Result {
    writeln!(out, "\tchain {} {{", chain.name)?;
    if let Some(hook) = chain.hook {
        let (kind, name, priority) = (hook.chain_type(), hook.point.name(), hook.priority);
        writeln!(out, "\t\ttype {kind} hook {name} priority {priority}; policy accept;")?;
    }
    for rule in &chain.rules {
        writeln!(out, "\t\t{}", rule.text(family))?;
    }
    writeln!(out, "\t}}")
}
