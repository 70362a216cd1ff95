# R's answers on policies.csv for test_families_against_r.py.
# Run from the repository's root: Rscript tests/reference/r/make_family_answers.R
# Needs MASS, nnet, mgcv, ordinal, brglm2, glmnet and jsonlite.

invisible(Sys.setlocale("LC_COLLATE", "C"))
d <- read.csv("tests/reference/r/policies.csv", stringsAsFactors = TRUE)
d$band <- factor(findInterval(d$y, c(2, 3, 4)))
d$lumpy <- d$count * d$freq
strict_control <- glm.control(epsilon = 1e-14, maxit = 500)
get_std_errors <- function(m) sqrt(diag(vcov(m)))
cases <- list()

m <- MASS::glm.nb(lumpy ~ a + x + offset(log(exposure)), d, weights = w, control = glm.control(1e-12, 200))
cases$negative_binomial <- list(
  coef = coef(m), std_error = get_std_errors(m), theta = m$theta, loglik = m$twologlik / 2, deviance = deviance(m)
)

fit_tweedie <- function(p) {
  m <- glm(loss ~ a + x + offset(log(exposure)), mgcv::Tweedie(p), d, weights = w, control = strict_control)
  density <- function(f) sum(mgcv::ldTweedie(d$loss, fitted(m), rho = f - log(d$w), theta = rep(qlogis(p - 1), nrow(d)), a = 1 + 1e-12, b = 2 - 1e-12)[, 1])
  optimum <- optimize(density, c(-3, 3), maximum = TRUE, tol = 1e-9)
  list(coef = coef(m), power = p, dispersion = exp(optimum$maximum), loglik = optimum$objective)
}
cases$tweedie <- fit_tweedie(optimize(function(p) fit_tweedie(p)$loglik, c(1.1, 1.9), maximum = TRUE, tol = 1e-8)$maximum)

m <- glm(cost ~ a + x, quasi("log", "mu^3"), d, weights = w, control = strict_control)
cases$quasi <- list(coef = coef(m), std_error = get_std_errors(m), deviance = deviance(m))

m <- nnet::multinom(b ~ a + x, d, weights = w, reltol = 1e-16, maxit = 5000, Hess = TRUE, trace = FALSE)
cases$multinomial <- list(coef = c(t(coef(m))), std_error = get_std_errors(m), deviance = deviance(m))

for (link in c("logit", "probit", "cloglog", "loglog")) {
  m <- ordinal::clm(band ~ a + x + offset(log(exposure)), data = d, weights = w, link = link, gradTol = 1e-10)
  cases[[paste0("ordinal_", link)]] <- list(coef = coef(m), std_error = get_std_errors(m), loglik = m$logLik)
}

fit_firth <- function(formula, family) {
  m <- glm(formula, family, d, method = brglm2::brglmFit, type = "MPL_Jeffreys", epsilon = 1e-11, maxit = 5000, slowit = 0.5)
  stopifnot(m$converged)
  list(coef = coef(m), std_error = get_std_errors(m), deviance = deviance(m))
}
cases$firth_logit <- fit_firth(cbind(wins, trials - wins) ~ a + x, binomial())
cases$firth_probit <- fit_firth(hit ~ a + x + offset(log(exposure)), binomial("probit"))
cases$firth_poisson <- fit_firth(count ~ a + x + offset(log(exposure)), poisson())
cases$firth_separated <- fit_firth(I(x > 0) ~ a + x, binomial())

columns <- model.matrix(~ a + x + z + age, d)[, -1]
fit_glmnet <- function(y, family, lambda, ...) {
  m <- glmnet::glmnet(columns, y, family, weights = d$w, lambda = lambda * c(4, 2, 1), thresh = 1e-22, maxit = 1e7, ...)
  list(coef = as.matrix(coef(m))[, 3])
}
cases$lasso <- fit_glmnet(d$y, "gaussian", 0.05)
cases$elastic_net <- fit_glmnet(d$count, "poisson", 0.05, alpha = 0.4, offset = log(d$exposure))
cases$ridge <- fit_glmnet(d$hit, "binomial", 0.05, alpha = 0)
cases$unstandardized <- fit_glmnet(d$hit, "binomial", 0.01, standardize = FALSE)
cases$factors <- fit_glmnet(d$count, "poisson", 0.05, penalty.factor = c(2, 2, 2, 0, 1, 1))
cases$bounded <- fit_glmnet(d$count, "poisson", 0.01, upper.limits = c(Inf, Inf, Inf, 0.1, Inf, Inf), lower.limits = c(0, 0, 0, -Inf, -Inf, -Inf))

max_lambda <- glmnet::glmnet(columns, d$count, "poisson", weights = d$w)$lambda[1]
m <- glmnet::glmnet(columns, d$count, "poisson", weights = d$w, thresh = 1e-22, maxit = 1e7, lambda = max_lambda * 1e-4^seq(0, 1, length.out = 15))
cases$path <- list(alphas = m$lambda, coef = t(as.matrix(coef(m))))

columns <- columns[, 4:6]
cases$no_intercept <- fit_glmnet(d$count, "poisson", 0.05, intercept = FALSE)
cases$no_intercept$coef <- cases$no_intercept$coef[-1]

jsonlite::write_json(cases, "tests/reference/r/family_answers.json", digits = NA, auto_unbox = TRUE)
