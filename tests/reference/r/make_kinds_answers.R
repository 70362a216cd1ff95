# Writes the rows and the answers that fitted_models.py and test_model_kinds_against_r.py use.
# Run from the repository's root: Rscript tests/reference/r/make_kinds_answers.R
# Needs nnet, MASS, mgcv, lme4, geepack, car and jsonlite.

set.seed(11)
n <- 600
d <- data.frame(
  x = round(rnorm(n), 2), z = round(runif(n, 0, 4), 2), hour = round(runif(n, 0, 24), 1),
  f = sample(c("a", "b", "c"), n, TRUE), g = sort(sample(30, n, TRUE)), h = sample(3, n, TRUE),
  exposure = round(runif(n, 0.5, 2), 2), copies = sample(3, n, TRUE)
)
d$x <- round(d$x + 0.3 * d$z - 0.6 + 0.5 * (d$f == "c"), 2)
eta <- with(d, 0.4 * x + 0.5 * sin(2 * z) + 0.4 * (f == "b") + 0.3 * cos(hour * pi / 12) +
  rnorm(30, 0, 0.4)[g] + rnorm(90, 0, 0.3)[3 * g - h + 1])
d$count <- rpois(n, d$exposure * exp(eta))
d$even <- rbinom(n, 4, plogis(0.4 * d$x))
d$amount <- round(rgamma(n, 2 * d$count), 2)
d$size <- round(eta + rnorm(n), 2)
d$flag <- as.integer(eta + rlogis(n) > 0)
utilities <- cbind(0, eta, 0.3 * d$z - 0.5 * d$x - 0.5) - log(rexp(3 * n))
d$choice <- c("bus", "car", "on foot")[max.col(utilities)]
d$grade <- findInterval(eta + rlogis(n), c(-1, 0.3, 1.5))
write.csv(d, "tests/reference/r/kinds.csv", row.names = FALSE, quote = FALSE)

reported_rows <- 1:10
strict_control <- list(reltol = 1e-15, maxit = 1000)
compute_wald <- function(b, v, which) drop(b[which] %*% solve(v[which, which], b[which]))
answers <- list()

fit_multinomial <- function(formula) {
  nnet::multinom(formula, d, reltol = 1e-15, maxit = 1000, Hess = TRUE, trace = FALSE)
}
m <- fit_multinomial(choice ~ x + z + f)
b <- as.vector(t(coef(m)))
full_deviance <- deviance(m)
answers$multinomial <- list(
  chances = fitted(m)[reported_rows, ], response = residuals(m)[reported_rows, ], odds = exp(b),
  accuracy = mean(predict(m) == d$choice), wald = compute_wald(b, vcov(m), c(4, 5, 9, 10)),
  anova = sapply(c(choice ~ z + f, choice ~ x + f, choice ~ x + z), \(f) deviance(fit_multinomial(f)) - full_deviance)
)

fit_ordinal <- function(terms) {
  formula <- reformulate(c(terms, "offset(log(exposure))"), "factor(grade)")
  MASS::polr(formula, d, Hess = TRUE, control = strict_control)
}
terms <- c("x", "z", "f")
m <- fit_ordinal(terms)
answers$ordinal <- list(
  chances = fitted(m)[reported_rows, ], odds = exp(coef(m)), accuracy = mean(max.col(fitted(m)) == d$grade + 1),
  wald = compute_wald(coef(m), vcov(m), 3:4), vif = car::vif(m)[, 1],
  # car::Anova would drop the offset from the smaller models.
  anova = sapply(1:3, \(i) deviance(fit_ordinal(terms[-i])) - deviance(m))
)

count_formula <- count ~ x + z + f + offset(log(exposure))
m <- MASS::glm.nb(count_formula, d, control = glm.control(1e-12, 100))
answers$theta <- list(
  leverage = hatvalues(m)[reported_rows], cooks = cooks.distance(m)[reported_rows], vif = car::vif(m)[, 1],
  anova = drop1(glm(count_formula, MASS::negative.binomial(m$theta), d))$Deviance[-1] - deviance(m),
  wald = compute_wald(coef(m), vcov(m), 4:5), link_error = predict(m, d[reported_rows, ], se.fit = TRUE)$se.fit
)

m <- mgcv::gam(count ~ x + s(z, bs = "ps") + f + offset(log(exposure)), poisson, d, method = "REML")
answers$smooth <- list(
  leverage = influence(m)[reported_rows], cooks = cooks.distance(m)[reported_rows], wald = compute_wald(coef(m), vcov(m), 3:4),
  link_error = predict(m, d[reported_rows, ], se.fit = TRUE)$se.fit, test = summary(m)$s.table[1, 2:3]
)

m <- lme4::lmer(size ~ x + z + f + (1 | g / h), d)
answers$nested <- list(
  leverage = hatvalues(m)[reported_rows], cooks = cooks.distance(m)[reported_rows], vif = car::vif(m)[, 1],
  wald = compute_wald(lme4::fixef(m), as.matrix(vcov(m)), 4:5) / 2,
  ratio = 2 * as.numeric(logLik(m) - logLik(lme4::lmer(size ~ x + z + f + (1 | g), d)))
)

m <- geepack::geeglm(count_formula, poisson, d, id = g, corstr = "exchangeable",
                     control = geepack::geese.control(epsilon = 1e-10))
answers$gee <- list(wald = compute_wald(coef(m), vcov(m), 4:5))

answers <- rapply(answers, \(v) if (is.matrix(v)) unname(v) else as.vector(v), how = "list")
jsonlite::write_json(c(list(r = R.version.string), answers), "tests/reference/r/kinds_answers.json",
                     digits = 10, auto_unbox = TRUE)
