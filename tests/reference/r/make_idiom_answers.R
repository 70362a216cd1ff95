# Writes idioms.csv and idiom_answers.json. Run it from this directory: Rscript make_idiom_answers.R
library(splines)
set.seed(12)
n <- 60
data <- data.frame(
  x = round(runif(n, 1, 9), 2), z = round(rnorm(n), 3), k = sample(c(2, 9, 10), n, TRUE),
  g = sample(c("a", "b", "c"), n, TRUE), amount = round(pmax(rnorm(n, 0.2), 0), 2),
  day = format(as.Date("2024-01-01") + sample(400, n)), y = round(rexp(n) + 0.1, 3)
)
write.csv(data, "idioms.csv", row.names = FALSE)

terms <- c(
  "I((x - mean(x)) / sd(x)) + I(z / var(z)) + I(amount / IQR(amount)) + I(k / sum(k))",
  "I(x > median(x)) + pmin(z, quantile(z, 0.9)) + I((k - min(k)) / (max(k) - min(k)))",
  "I(x - sum(k * x) / sum(k)) + scale(z, center = median(z), scale = IQR(z))",
  "cut(x, 3) + cut(z, quantile(z, (0:3) / 3), include.lowest = T)",
  "cut(amount, unique(quantile(amount)), include.lowest = TRUE) + cut(z, c(-Inf, mean(z), Inf))",
  "cut(x, seq(0, 10, 2.5), right = F) + cut(z, seq(min(z) - 1, max(z), length.out = 3))",
  "ns(x, knots = quantile(x, c(0.3, 0.6)), Boundary.knots = range(x))",
  "I(k %in% rep(c(2, 9), each = 2)) + I(round(x) %in% seq(1, by = 2, length.out = 3))",
  "round(x, 1) + round(z * 100, -1) + trunc(z * 3) + as.integer(x / 2)",
  "asin(z / 4) + atan(x) + sinh(z) + cosh(z) + asinh(amount) + log(x, 3)",
  "pnorm(z) + qnorm(x / 10) + plogis(amount) + sin(2 * pi * x / 7)",
  "xor(x > 4, k > 2) + as.logical(amount) + is.finite(log(pmax(z, 0))) + as.double(g == 'a')",
  "as.character(k) + as.numeric(as.character(x)) + base::abs(z) + stats::poly(amount, 2L)",
  "relevel(factor(k), ref = 2) + relevel(factor(g), 'c')",
  "C(factor(k), contr.poly) + C(factor(g), contr.helmert)",
  "C(factor(k), contr.SAS) + C(factor(g), contr.treatment(3, base = 2))",
  "factor(k, levels = c(10, 2, 9), labels = c('high', 'low', 'high'))",
  "interaction(k, factor(g, levels = c('c', 'a', 'b')), sep = '_')",
  "interaction(x > 5, cut(z, c(-9, 0, 9)))",
  "as.numeric(as.Date(day) - min(as.Date(day))) + I(as.Date(day) > as.Date('1/6/24', '%d/%m/%y'))",
  "pnorm(x, mean(x), sd = 2) + qlogis(x / 10, 1, 2)",
  "ifelse(x > 2, z, NA)"
)
fits <- lapply(terms, function(right) {
  model <- glm(as.formula(paste("y ~", right)), data = data)
  list(terms = right, coef = unname(coef(model)))
})

calls <- c(
  sprintf("ns(%s, df = %d, intercept = %s)", rep(c("x", "z"), each = 12), 2:7, rep(c(FALSE, TRUE), each = 6)),
  "ns(x, df = 1)", "ns(x * 11 / 7, df = 3)", "ns(x, knots = c(3, 3, 7))", "ns(x, knots = c(2.2, 5.1), Boundary.knots = c(2, 8))",
  "ns(amount, df = 5)", "bs(amount, df = 7)", "ns(I(-amount), df = 5, intercept = TRUE)"
)
bases <- lapply(calls, function(text) {
  basis <- suppressWarnings(eval(str2lang(text), data))
  list(call = text, rows = unname(unclass(basis)[1:3, , drop = FALSE]))
})

families <- c("poisson(link = 'sqrt')", "Gamma(log)", "inverse.gaussian()", "gaussian('log')",
              "inverse.gaussian(link = '1/mu^2')", "quasi(link = log, variance = 'mu^2')")
links <- lapply(families, function(text) {
  model <- glm(k ~ x, eval(str2lang(text)), data, epsilon = 1e-14, maxit = 100)
  list(family = text, coef = unname(coef(model)))
})
answers <- list(fits = fits, bases = bases, families = links)
writeLines(jsonlite::toJSON(answers, digits = 14, auto_unbox = TRUE, na = "null"), "idiom_answers.json")
