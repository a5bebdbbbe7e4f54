//! An explanation as text: a table of the kernels, and the totals below it.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::fmt;
use std::time::Duration;

use super::{Explanation, KernelInfo, Totals};
use crate::printable::printable;

/// The lines of a profile's totals, and the characters of each one's ops.
const SHOWN_GROUPS: usize = 20;
const OPS_WIDTH: usize = 60;

/// A number to three figures, with a decimal prefix before its unit.
fn scaled(mut number: f64, unit: &str) -> String {
    let mut prefixes = ["", "k", "M", "G", "T", "P", "E"].as_slice();
    while number >= 999.5 && prefixes.len() > 1 {
        (number, prefixes) = (number / 1e3, &prefixes[1..]);
    }
    let decimals =
        if prefixes[0].is_empty() { 0 } else { usize::from(number < 99.95) + usize::from(number < 9.995) };
    format!("{number:.decimals$} {}{unit}", prefixes[0])
}

pub(super) fn bytes(count: u64) -> String {
    scaled(count as f64, "B")
}

pub(super) fn flops(count: u64) -> String {
    scaled(count as f64, "FLOP")
}

fn counted(count: usize, noun: &str) -> String {
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}

/// The time in milliseconds, and the bytes and the operations in a second.
pub(super) fn speed(time: Duration, bytes: u64, flops: u64) -> [String; 3] {
    let seconds = time.as_secs_f64();
    let rate = |count, unit| if time.is_zero() { "-".into() } else { scaled(count as f64 / seconds, unit) };
    [format!("{:.3} ms", seconds * 1e3), rate(bytes, "B/s"), rate(flops, "FLOP/s")]
}

/// Names come from model files, and must neither steer a terminal nor break a table.
fn one_line(text: &str) -> String {
    printable(text).replace('\n', "\\n")
}

impl KernelInfo {
    fn work(&self) -> String {
        let ops = if self.ops.is_empty() { "copy".to_owned() } else { self.ops.join(" + ") };
        format!("{ops} -> {}", self.results.join(", "))
    }
}

impl Explanation {
    /// The lines below the table, each with its label.
    pub(super) fn summary(&self) -> Vec<(&'static str, String)> {
        let totals = |totals: Totals, noun| {
            format!(
                "{}, {} moved, {}",
                counted(totals.kernels, noun),
                bytes(totals.bytes),
                flops(totals.flops)
            )
        };
        let memory = self.memory;
        let [peak, weights, ports, workspace] =
            [memory.peak, memory.weights, memory.inputs_and_outputs, memory.workspace].map(bytes);
        let mut lines = vec![
            ("before fusion", totals(self.before_fusion, "op")),
            ("after fusion", totals(self.after_fusion, "kernel")),
            (
                "peak memory",
                format!("{peak}: {weights} of weights, {workspace} of workspace, {ports} in and out"),
            ),
        ];
        if let Some(time) = self.time() {
            let speed = speed(time, self.after_fusion.bytes, self.after_fusion.flops);
            lines.push(("in kernels", speed.join(", ")));
        }
        if !self.sizes.is_empty() {
            let sizes: Vec<_> = self.sizes.iter().map(|(name, size)| format!("{name} = {size}")).collect();
            lines.push(("at the sizes", sizes.join(", ")));
        }
        lines
    }

    fn time(&self) -> Option<Duration> {
        self.kernels.iter().map(|kernel| kernel.time).reduce(|a, b| Some(a? + b?))?
    }

    /// A row of headings, and one for each kernel. A profile has times in place of the reasons for cuts.
    fn rows(&self) -> Vec<Vec<String>> {
        let (total, first) = (self.time(), self.kernels.first());
        let mut headings = vec!["kernel", "stream", "moves", "computes"];
        headings
            .extend(first.and_then(|kernel| kernel.registers).iter().flat_map(|_| ["registers", "spills"]));
        headings.extend(total.iter().flat_map(|_| ["share", "time", "traffic", "rate"]));
        headings.push(if total.is_some() {
            "ops -> results  (loops)"
        } else {
            "ops -> results  (why fusion stopped)"
        });

        let rows = self.kernels.iter().map(|kernel| {
            let name = format!("{}{}", "| ".repeat(kernel.loop_depth), kernel.name);
            let mut row = vec![name, kernel.stream.to_string(), bytes(kernel.bytes), flops(kernel.flops)];
            row.extend(kernel.registers.map(|registers| registers.to_string()));
            row.extend(kernel.spill_bytes.map(|spilled| bytes(spilled.into())));
            if let Some((time, total)) = kernel.time.zip(total) {
                row.push(format!(
                    "{:.1}%",
                    100.0 * time.div_duration_f64(total.max(Duration::from_nanos(1)))
                ));
                row.extend(speed(time, kernel.bytes, kernel.flops));
            }
            let remark = if total.is_some() { &kernel.extents } else { &kernel.cut };
            row.push(one_line(&format!("{}  ({remark})", kernel.work())));
            row
        });
        std::iter::once(headings.into_iter().map(String::from).collect()).chain(rows).collect()
    }
}

impl fmt::Display for KernelInfo {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}: {}", self.name, one_line(&self.work()))
    }
}

impl Explanation {
    /// A profile's time by the ops of its kernels, the slowest first, in lines that fit a terminal.
    fn write_totals(&self, f: &mut fmt::Formatter<'_>, total: Duration) -> fmt::Result {
        let mut groups = BTreeMap::<String, (Duration, Totals)>::new();
        for kernel in &self.kernels {
            let mut ops = kernel.ops.clone();
            ops.dedup();
            let name = if ops.is_empty() { "copy".into() } else { one_line(&ops.join(" + ")) };
            let (time, totals) = groups.entry(name).or_default();
            *time += kernel.time.unwrap_or_default();
            *totals = Totals {
                kernels: totals.kernels + 1,
                bytes: totals.bytes + kernel.bytes,
                flops: totals.flops + kernel.flops,
            };
        }
        let mut groups = Vec::from_iter(groups);
        groups.sort_by_key(|(_, (time, _))| Reverse(*time));
        writeln!(f, "kernels   share         time    traffic          rate  ops")?;
        for (ops, (time, Totals { kernels, bytes, flops })) in groups.iter().take(SHOWN_GROUPS) {
            let share = 100.0 * time.div_duration_f64(total.max(Duration::from_nanos(1)));
            let [time, traffic, rate] = speed(*time, *bytes, *flops);
            writeln!(
                f,
                "{kernels:7}  {share:5.1}%  {time:>11}  {traffic:>9}  {rate:>12}  {ops:.OPS_WIDTH$}"
            )?;
        }
        writeln!(f)
    }
}

/// A profile shows its totals by op. With `{:#}`, or if it has few kernels, each kernel comes before those.
impl fmt::Display for Explanation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if !self.kernels.is_empty() {
            let mut rows = self.rows();
            let widest = |column| rows.iter().filter_map(|row| row.get(column)).map(String::len).max();
            let widths: Vec<usize> = (0..rows[0].len()).filter_map(widest).collect();
            if self.time().is_some() && !f.alternate() && self.kernels.len() > SHOWN_GROUPS {
                rows.clear();
            }
            for row in &rows {
                let [name, figures @ .., work] = &row[..] else { continue };
                write!(f, "{name:0$}", widths[0])?;
                figures
                    .iter()
                    .zip(&widths[1..])
                    .try_for_each(|(figure, width)| write!(f, "  {figure:>width$}"))?;
                writeln!(f, "  {work}")?;
            }
            rows.first().map_or(Ok(()), |_| writeln!(f))?;
            self.time().map_or(Ok(()), |total| self.write_totals(f, total))?;
            self.summary()
                .iter()
                .try_for_each(|(label, text)| writeln!(f, "{label:15}{}", one_line(text)))?;
        }
        write!(f, "{} for {}", counted(self.kernels.len(), "kernel"), self.target)
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn amounts_have_three_figures() {
        let shown = [0, 999, 1000, 9_996, 99_960, 999_499, 999_500, u64::MAX].map(super::bytes);
        assert_eq!(shown, ["0 B", "999 B", "1.00 kB", "10.0 kB", "100 kB", "999 kB", "1.00 MB", "18.4 EB"]);
    }
}
