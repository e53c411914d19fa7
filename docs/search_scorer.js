// Sphinx's own weights, with a heading that matches the query put first, and reports of results after worked examples.
var Scorer = {
  score: ([page, title, anchor, description, score]) =>
    score +
    (anchor ? 3 : 0) -
    (/^(results|performance|data$)/.test(page) ? 5 : 0) -
    (title.startsWith("jaxcso.problems.") ? 5 : 0), // a builder is named after its topic, whose guide comes first
  objNameMatch: 11,
  objPartialMatch: 6,
  objPrio: { 0: 15, 1: 5, 2: -5 },
  objPrioDefault: 0,
  title: 15,
  partialTitle: 7,
  term: 5,
  partialTerm: 2,
};
