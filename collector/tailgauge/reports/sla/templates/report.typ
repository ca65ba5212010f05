// Draws the blocks of blocks.py. Strings are shown as they are: never pass one to `eval`.
#let doc = json(bytes(sys.inputs.document))

#let ink = rgb("#1c2127")
#let muted = rgb("#5b636e")
#let rule = rgb("#d9dde2")
#let wash = rgb("#f4f5f7")
#let blue = rgb("#0072b2")
#let small = 7.2pt

#set document(title: doc.title, author: if doc.issuer == none { () } else { doc.issuer })
#set text(
  // Noto Sans has no ≤, and that of its CJK sibling is as wide as a Chinese character.
  font: ("Noto Sans", (name: "DejaVu Sans Mono", covers: regex("[≤≥]")), "Noto Sans CJK SC")
    + ("Arabic", "Hebrew", "Devanagari", "Thai").map(script => "Noto Sans " + script)
    + ("Noto Emoji",),
  size: 9pt, fill: ink, lang: "en", number-width: "tabular", ligatures: false,
)
#set par(leading: 0.55em, spacing: 0.9em)
#set list(spacing: 0.65em, marker: text(fill: muted)[•])

// A long name may break anywhere.
#show regex("[^\\s\\-/\\p{Han}\\p{Hiragana}\\p{Katakana}\\p{Thai}]{17,}"): run => run.text.clusters().join(box())

// A character in no font is drawn as the first font's empty box, so its width is that box's in any font.
#let is-missing(character) = ("Noto Sans", "Libertinus Serif").all(font => (
  measure(text(font: font, character)).width == measure(text(font: font, fallback: false, "\u{10FFFF}")).width
))
#show: body => context {
  let missing = json(bytes(sys.inputs.unusual)).filter(is-missing)
  if missing == () { return body }
  show regex(missing.join("|")): found => "[U+" + upper(str(found.text.to-unicode(), base: 16)) + "]"
  body
}

#set page(
  paper: "a4",
  margin: (x: 18mm, top: 24mm, bottom: 20mm),
  header-ascent: 6mm,
  header: context {
    set text(size: 7.6pt, fill: muted)
    if doc.simulated != none {
      block(width: 100%, fill: rgb("#fbecc8"), inset: (x: 6pt, y: 4pt), below: 6pt,
        text(fill: ink, weight: 600, doc.simulated))
    }
    if here().page() > 1 { grid(columns: (1fr, auto), column-gutter: 1em, doc.header, doc.period) }
  },
  footer: context {
    set text(size: 7.6pt, fill: muted)
    [#doc.footer #h(1fr) Page #here().page() of #counter(page).final().first()]
  },
)

#show heading.where(level: 1): set text(size: 13.5pt, weight: 600)
#show heading.where(level: 1): set block(above: 24pt, below: 10pt)
#show heading.where(level: 2): set text(size: 10pt, weight: 600)
#show heading.where(level: 2): set block(above: 15pt, below: 7pt)

#let dot(colour) = box(circle(radius: 0.3em, fill: rgb(colour)), inset: (right: 0.4em), baseline: -0.03em)

#let bar(ratio, width, height, track: none) = box(width: width, height: height, fill: track,
  align(left, box(width: ratio * 100%, height: height, fill: blue)))

#let cell(it) = {
  if it.colour != none { dot(it.colour) }
  if it.strong { text(weight: 600, it.text) } else { it.text }
  if it.bar_ratio != none {
    if it.text == "" { bar(it.bar_ratio, 100%, 5pt) } else { block(above: 4pt, below: 4pt, bar(it.bar_ratio, 42pt, 2.5pt, track: rule)) }
  }
  if it.notes != () {
    if it.bar_ratio == none { linebreak() }
    text(size: small, fill: muted, it.notes.join("\n"))
  }
}

#let fact(it) = {
  block(below: 5pt, text(size: small, fill: muted, it.label))
  cell(it.cell)
}

// A row stays on one page, unless it might not fit on one.
#let draw-row(row) = {
  let tall = row.any(it => (it.text, ..it.notes).join().len() > 700)
  row.map(it => table.cell(breakable: tall, cell(it)))
}

#let draw-grid(it) = {
  set text(size: if it.columns.len() > 8 { 7.4pt } else { 8.2pt })
  let last = it.columns.len() - 1
  let gap = if last > 7 { 1.5pt } else { 4pt }
  let follows-figures(x) = x > 0 and it.columns.at(x - 1).numeric and not it.columns.at(x).numeric
  // A short table is not split between pages.
  block(breakable: it.splits or it.rows.len() > 9, above: 8pt, below: 8pt, table(
    columns: it.columns.map(column => column.width * 1fr),
    align: (x, y) => (if it.columns.at(x).numeric { right } else { left }) + (if y == 0 { bottom } else { top }),
    inset: (x, y) => (
      left: if x == 0 { 0pt } else if follows-figures(x) { 9pt } else { gap },
      right: if x == last { 0pt } else { gap },
      y: 4.6pt,
    ),
    stroke: (x, y) => (bottom: if y == 0 { 0.6pt + muted } else { 0.4pt + rule }),
    table.header(..it.columns.map(column => text(size: 0.88em, fill: muted, column.heading))),
    ..it.rows.map(draw-row).flatten(),
  ))
}

#let draw-card(it) = block(width: 100%, breakable: false, stroke: 0.5pt + rule, radius: 3pt, above: 9pt, below: 9pt, {
  block(inset: 10pt, below: 0pt, {
    grid(columns: (1fr, auto), column-gutter: 1em, row-gutter: 6pt,
      text(size: 10.5pt, weight: 600, it.title), cell(it.verdict),
      grid.cell(colspan: 2, text(size: 7.8pt, fill: muted, it.subtitle)))
    par(it.lines.join("\n"))
    v(2pt)
    grid(columns: (1fr,) * 4, column-gutter: 8pt, row-gutter: 10pt, ..it.facts.map(fact))
  })
  if it.days != () {
    set text(size: 8.2pt)
    block(width: 100%, inset: (x: 10pt, y: 8pt), above: 0pt, fill: wash, radius: (bottom: 3pt),
      grid(columns: (1fr,) * calc.max(it.days.len(), 7), ..it.days.map(fact)))
  }
})

#let draw(it) = {
  if it.kind == "heading" {
    heading(level: 2, it.text)
  } else if it.kind == "paragraph" {
    block(sticky: it.leads, if it.muted { text(size: 8.2pt, fill: muted, it.text) } else { it.text })
  } else if it.kind == "bullets" {
    list(..it.items)
  } else if it.kind == "grid" {
    draw-grid(it)
  } else if it.kind == "card" {
    draw-card(it)
  } else if it.kind == "figure" {
    block(breakable: false, sticky: it.leads, above: if it.leads { 8pt } else { 16pt }, {
      block(below: 6pt, text(size: 8.2pt, fill: muted, it.caption))
      image(bytes(it.svg), format: "svg", width: 100%, alt: it.caption)
    })
  }
}

#grid(columns: (auto, 1fr), column-gutter: 2em, align: (left, right),
  text(size: 10.5pt, weight: 600, fill: blue)[Service level report],
  if doc.issuer != none { text(size: 10.5pt, fill: muted, doc.issuer) })
#block(above: 13pt, below: 15pt, text(size: if doc.scope.clusters().len() > 40 { 12pt } else { 24pt }, weight: 600, doc.scope))
#block(stroke: (top: 0.5pt + rule), inset: (top: 9pt), grid(columns: (5fr, 2.6fr, 3.2fr), column-gutter: 8pt, ..doc.facts.map(fact)))
#if doc.revision_note != none { block(above: 10pt, text(size: 8.2pt, doc.revision_note)) }

#let tone = rgb(doc.verdict.colour)
#block(width: 100%, above: 14pt, inset: (x: 13pt, y: 12pt), fill: tone.lighten(92%), stroke: (left: 3pt + tone), {
  block(below: 9pt, text(size: 15pt, weight: 600, upper(doc.verdict.text.first()) + doc.verdict.text.slice(1)))
  text(size: 10.5pt, doc.headline)
})
#{
  set heading(outlined: false)
  doc.overview.map(draw).join()
}
// If the first page has run over, the next is not left nearly blank as well.
#metadata(none) <overview-end>
#context if locate(<overview-end>).page() == 1 { pagebreak(weak: true) }

#for section in doc.sections {
  heading(level: 1, section.title)
  section.blocks.map(draw).join()
}
